"""Libraries that take the GPU at import, and workers that talk to each other."""

import importlib.util

import pytest

pytestmark = pytest.mark.gpu


def test_a_module_that_takes_the_gpu_at_import_sees_its_workers_variable(notebook):
    (notebook.folder / "grabber.py").write_text(
        "import os, torch\n_seen = os.environ.get('FLAVOUR')\nheld = torch.ones(1, device='cuda')\n"
        "def report():\n    return _seen, torch.cuda.device_count(), held.item()\n"
    )
    notebook.run(
        "sys.path.insert(0, os.getcwd()); import grabber; pool = nbgpu.Pool(2, env={'FLAVOUR': 'w{worker}'})"
    )
    notebook.run("%%gpu_all -o r --pool pool\ngrabber.report()")
    notebook.run("pool.terminate(); sys.path.pop(0); del sys.modules['grabber']")
    assert notebook.value("list(r)") == [("w0", 1, 1), ("w1", 1, 1)]


@pytest.mark.parametrize("order", [("cupy", "torch"), ("torch", "cupy")])
def test_two_gpu_libraries_start_in_the_users_order(notebook, order):
    pytest.importorskip("cupy")
    starts = {"cupy": "import cupy; cupy.ones(1)", "torch": "import torch; torch.ones(1).cuda()"}
    notebook.run("pool = nbgpu.Pool(1, env={'ORDER': 'mine'})")
    notebook.run(f"""%%gpu_all -o r --pool pool
{starts[order[0]]}
was_alone = {order[1]!r} not in sys.modules
{starts[order[1]]}
array = cupy.zeros(4); torch.from_dlpack(array).add_(2); torch.cuda.synchronize()
was_alone, float(array.sum())""")
    notebook.run("pool.terminate()")
    assert notebook.value("r[0]") == (True, 8)


@pytest.mark.parametrize(("workers", "backend"), [(1, "nccl"), (2, "gloo")])
def test_the_group_uses_nccl_where_each_worker_has_its_own_gpu(notebook, workers, backend):
    notebook.run(f"import torch, torch.distributed as dist; pool = nbgpu.Pool({workers}, gpus=[0])")
    notebook.run("""%%gpu_all --distributed -o r --pool pool
total = torch.ones(1, device="cuda"); dist.all_reduce(total)
dist.get_backend(), total""")
    notebook.run("pool.terminate()")
    assert (
        notebook.value("[(str(name), total.item()) for name, total in r]") == [(backend, workers)] * workers
    )


def test_a_setup_cell_keeps_captured_cuda_data_for_replacements(notebook):
    notebook.run("import torch; X = torch.ones(9_000_000, device='cuda'); pool = nbgpu.Pool(1)")
    notebook.run("%%gpu_setup --pool pool\ndoubled = X * 2")
    notebook.run("X.zero_(); pool.restart()")
    assert notebook.value("pool.apply(lambda: (doubled.is_cuda, doubled[-1].item()))") == (True, 2)
    notebook.run("pool.terminate()")


def test_spawned_ranks_have_their_gpu_current(notebook):
    notebook.run("""
import torch, torch.distributed as dist
def main(rank, size):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    total = torch.full([1], rank + 1.0, device=f"cuda:{rank % torch.cuda.device_count()}")
    dist.all_reduce(total); dist.destroy_process_group()
    return total
""")
    for _ in range(2):
        assert (
            notebook.value("[(t.is_cuda, t.item()) for t in nbgpu.spawn(main, (2,), 2)]") == [(True, 3)] * 2
        )


def test_four_workers_with_jax_share_a_gpu_and_take_only_what_they_use(new_notebook):
    if importlib.util.find_spec("jax_plugins") is None:
        pytest.skip("needs a JAX that is built for CUDA")
    unset = ["JAX_PLATFORMS", "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"]
    notebook = new_notebook(**dict.fromkeys(unset))
    notebook.run("%gpu_pool --gpus 0 --per-gpu 4")
    notebook.run("""%%gpu_all -o r
import jax
total, device = float(jax.numpy.ones(1000).sum()), jax.devices()[0]
device.platform, total, device.memory_stats().get("pool_bytes", 0) < 2**30""")
    assert notebook.value("list(r)") == [("gpu", 1000, True)] * 4


def test_nccl_reads_a_variable_that_has_changed_since_the_last_group(new_notebook):
    notebook = new_notebook(NCCL_DEBUG=None, NCCL_DEBUG_FILE=None)
    cell = """%%gpu_all --distributed
import torch
torch.distributed.all_reduce(torch.ones(1, device="cuda"))
torch.cuda.synchronize()"""
    log = notebook.folder / "nccl.log"
    notebook.run("import os\n%gpu_pool --gpus 0")
    notebook.run(cell)
    notebook.run(f"os.environ.update(NCCL_DEBUG='INFO', NCCL_DEBUG_FILE={str(log)!r})")
    assert "NCCL_DEBUG_FILE has changed, so the workers restart" in notebook.run(cell).text
    assert "NCCL INFO" in log.read_text()


def test_a_rank_leaves_its_nccl_group_for_a_new_one_and_keeps_its_names(notebook):
    notebook.run("import torch, torch.distributed as dist; pool = nbgpu.Pool(2, gpus=[0])")
    notebook.run("""%%gpu_all --distributed --on 0 --pool pool
total = torch.ones(1, device="cuda"); dist.all_reduce(total)
assert dist.get_backend() == "nccl"
""")
    notebook.run("%%gpu_all --on 1 --pool pool\ntotal = torch.ones(1, device='cuda')")
    notebook.run("%%gpu_all --distributed -o r --pool pool\ndist.all_reduce(total)\ntotal.item()")
    notebook.run("pool.terminate()")
    assert notebook.value("list(r)") == [2, 2]
