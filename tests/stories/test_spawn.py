"""`nbgpu.spawn` in the place of `torch.multiprocessing.spawn`."""

import pytest

pytestmark = pytest.mark.local

SCRIPT = """
import torch, torch.distributed as dist
import nbgpu as mp

def main(rank, size):
    dist.init_process_group("gloo", rank=rank, world_size=size)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total.item(), os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
"""


def test_a_script_runs_twice_with_only_its_import_changed(notebook):
    notebook.run(SCRIPT)
    before = set(notebook.descendants())
    expected = [(3, "0", "2"), (3, "1", "2")]
    assert notebook.value("list(mp.spawn(main, args=(2,), nprocs=2, join=True))") == expected
    assert set(notebook.descendants()) == before
    notebook.run("context = mp.spawn(main, args=(2,), nprocs=2, join=False)\nwhile not context.join(1): pass")
    assert notebook.value("list(context.result())") == expected


def test_one_failure_ends_all_ranks(notebook):
    cell = notebook.fail(
        "import time\nnbgpu.spawn(lambda rank: 1 / 0 if rank else time.sleep(600), nprocs=2)"
    )
    assert cell.error == "ZeroDivisionError"


@pytest.mark.parametrize("own_address", [False, True])
def test_the_rendezvous_listens_on_loopback_only(notebook, own_address):
    notebook.run(f"""
import psutil, torch.distributed as dist
def addresses(rank):
    if {own_address}:
        os.environ["MASTER_ADDR"] = "localhost"
    dist.init_process_group("gloo")
    sockets = getattr(psutil.Process(), "net_connections", None) or psutil.Process().connections
    listening = {{each.laddr.ip for each in sockets() if each.status == "LISTEN"}}
    dist.barrier()
    return listening""")
    assert notebook.value("list(nbgpu.spawn(addresses, nprocs=2))") == [{"127.0.0.1"}] * 2
