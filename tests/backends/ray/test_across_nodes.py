import pytest


def test_a_process_group_spans_the_nodes(bare_notebook):
    # Two ranks on one GPU make the group use gloo, which needs no real one.
    bare_notebook.run("%gpu_pool --ray auto --per-gpu 2")
    bare_notebook.run(
        """%%gpu_all --distributed -o r
import torch
total = torch.tensor(torch.distributed.get_rank() + 1)
torch.distributed.all_reduce(total)
int(total), os.environ["NODE"], hash("the same everywhere")"""
    )
    totals, nodes, hashes = zip(*bare_notebook.value("list(r)"), strict=True)
    assert totals == (21,) * 6
    assert set(nodes) == {"head", "second"}
    assert len(set(hashes)) == 1


def test_a_notebook_outside_the_cluster_uses_ray_client(bare_notebook, free):
    pytest.importorskip("grpc")
    bare_notebook.run("%gpu_pool --ray ray://127.0.0.1:10001 -n 1")
    bare_notebook.run("import numpy\nX = numpy.ones(1 << 20)")
    bare_notebook.run("%%gpu_map j in [2, 3] -o r\nX * j")
    assert bare_notebook.value("[float(array.mean()) for array in r]") == [2, 3]
    bare_notebook.run("%gpu_pool stop")
    assert free("GPU") == 3
