"""What goes wrong on a GPU, and who holds its memory."""

import pytest

from tests.kernel import wait_until

pytestmark = pytest.mark.gpu

HAS_CONTEXT = """
def has_context():
    import ctypes
    driver, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    driver.cuDevicePrimaryCtxGetState(0, ctypes.byref(ctypes.c_uint()), ctypes.byref(active))
    return bool(active.value)
"""


@pytest.mark.parametrize("ending", [".item()", "; None"], ids=["at once", "at the next synchronisation"])
def test_a_device_side_assert_fails_its_own_item_and_the_worker_is_replaced(notebook, ending):
    notebook.run("import torch; before = {worker.pid for worker in nbgpu.default_pool().status()}")
    index = "torch.tensor([9 if i == 3 else 0], device='cuda')"
    notebook.run(f"%%gpu_map i in range(12) -o r --keep-going\ntorch.ones(2, device='cuda')[{index}]{ending}")
    assert notebook.value("list(r.errors), 'device-side assert' in str(r.errors[3])") == ([3], True)
    assert notebook.value("len(r.completed)") == 11
    assert notebook.value("len(before - {worker.pid for worker in nbgpu.default_pool().status()})") == 1


def test_after_out_of_memory_the_next_item_has_the_memory(notebook):
    notebook.run(
        "import torch; torch.cuda.empty_cache(); pool = nbgpu.Pool(1); free = torch.cuda.mem_get_info()[0]"
    )
    cell = notebook.run("""%%gpu_map count in [2, 1, 2, 1] -o r --keep-going --pool pool
def hold():
    cycle = [torch.empty(int(free * 0.6), dtype=torch.uint8, device="cuda")]
    cycle.append(cycle)
    return cycle
len([hold() for _ in range(count)])""")
    notebook.run("pool.terminate()")
    assert notebook.value("r.completed, type(r.errors[0]) is torch.OutOfMemoryError") == ({1: 1, 3: 1}, True)
    assert " free of " in notebook.value("'\\n'.join(r.errors[0].__notes__)"), cell.text


def test_a_cupy_error_arrives_with_its_type(notebook):
    pytest.importorskip("cupy")
    notebook.run("import cupy; fail = [lambda: cupy.empty(1 << 45), lambda: cupy.cuda.Device(7).use()]")
    notebook.run("r = nbgpu.map(lambda f: f(), fail, keep_going=True)")
    assert notebook.value("type(r.errors[0]) is cupy.cuda.memory.OutOfMemoryError")
    assert notebook.value("type(r.errors[1]) is cupy.cuda.runtime.CUDARuntimeError, r.errors[1].status") == (
        True,
        101,
    )


def test_another_gpus_number_fails_with_a_note(notebook):
    notebook.run("import torch")
    assert "nbgpu.device()" in notebook.fail("%%gpu_map i in [0]\ntorch.ones(1).to('cuda:1')").traceback


def test_an_interrupt_ends_an_endless_kernel(notebook):
    notebook.run("import torch")
    cell = notebook.start("""%%gpu_map i in range(3) -o r
if i == 2:
    torch.cuda._sleep(1 << 50); print("launched"); torch.cuda.synchronize()
i""")
    notebook.wait_for(lambda: "launched" in cell.stdout)
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    assert notebook.value("0 in r.completed or 1 in r.completed, 2 in r.completed") == (True, False)
    assert notebook.value("list(nbgpu.map(lambda i: torch.ones(i).cuda().sum().item(), range(4)))") == [
        0,
        1,
        2,
        3,
    ]


def test_nobody_has_a_context_until_one_is_needed(new_notebook):
    notebook = new_notebook()
    notebook.run("import nbgpu, torch; X = torch.ones(3)" + HAS_CONTEXT)
    assert notebook.value(
        "nbgpu.map(lambda i: (str(nbgpu.device()), (X + i).sum().item(), has_context()), [1])[0]"
    ) == ("cuda:0", 6, False)
    notebook.run("nbgpu.map(lambda n: torch.ones(n).cuda(), [1, 9_000_000], to='cpu')")
    assert notebook.value("has_context()") is False
    notebook.run("nbgpu.map(lambda n: torch.ones(n).cuda(), [1])")
    assert notebook.value("has_context()") is True


def test_workers_give_memory_back_when_a_call_ends(notebook):
    notebook.run("import torch; free = lambda: torch.cuda.mem_get_info()[0] >> 20")
    notebook.run("%%gpu_all\nfloat((torch.ones(9, 9).cuda() @ torch.ones(9, 9).cuda()).sum())")
    notebook.run("X = torch.ones(1 << 28, device='cuda'); before = free()")
    notebook.run("%%gpu_map i in range(4)\ncycle = [X * 2]; cycle.append(cycle)\nfloat(cycle[0][0])")
    wait_until(lambda: notebook.value("before - free()") < 100)


def test_an_isolated_item_takes_its_memory_with_it(notebook):
    notebook.run(
        "import torch; torch.cuda.empty_cache(); pool = nbgpu.Pool(1); before = torch.cuda.mem_get_info()[0]"
    )
    notebook.run("""%%gpu_map i in range(3) -o r --isolate --pool pool
sys.leak = torch.empty(int(before * 0.6), dtype=torch.uint8, device="cuda")
os.getpid(), torch.full([9_000_000], i, device="cuda")""")
    assert notebook.value("len({pid for pid, _ in r}), [t[0].item() for _, t in r]") == (3, [0, 1, 2])
    assert notebook.value("(before - torch.cuda.mem_get_info()[0]) >> 20") < 500
    notebook.run("pool.terminate()")


def test_auto_stays_at_one_worker_for_items_that_fill_the_gpu(notebook):
    notebook.run(
        "import time, torch; torch.cuda.empty_cache(); size = int(torch.cuda.mem_get_info()[0] * 0.7)"
    )
    notebook.run("""
def fill(i):
    held = torch.empty(size, dtype=torch.uint8, device="cuda"); time.sleep(0.3)
    return nbgpu.worker().count
with nbgpu.Pool(per_gpu="auto") as pool:
    pool.map(abs, [0])  # A pool's first call begins with several workers, before anything is known.
    counts = pool.map(fill, range(14))""")
    assert notebook.value("set(counts)") == {1}


def test_an_item_saves_its_cuda_model_after_a_stop_and_finished_results_stay_on_the_gpu(notebook, marks):
    notebook.run("import torch")
    cell = notebook.start("""%%gpu_map i in range(2) -o r --checkpoint saved
weights = torch.full((1024, 1024), float(i), device="cuda")
try:
    while i and not count("go"):
        mark("training"), (weights @ weights).sum().item()
except KeyboardInterrupt:
    until("go"), torch.save(weights, "last.pt")
    raise
weights""")
    marks.wait("training"), wait_until(lambda: list(notebook.folder.glob("saved/results-*/*.pkl")))
    notebook.interrupt()
    assert notebook.finish(cell).error == "KeyboardInterrupt"
    marks.set("go")
    notebook.run("r.retry()")
    assert notebook.value("[(each.is_cuda, each.mean().item()) for each in r]") == [(True, 0), (True, 1)]
    assert notebook.value("torch.load('last.pt').mean().item()") == 1


def test_a_restart_runs_a_cuda_setup_as_it_stands_and_an_edited_cuda_item_runs_again(notebook):
    cell = "%%gpu_map row in rows -o r --resume\n(row * scale).sum().item()"
    notebook.run("import torch\nrows = torch.ones(2, 4, device='cuda').unbind()")
    for scale in (1, 2):
        notebook.run(f"%%gpu_setup\nscale = torch.tensor({scale}, device='cuda')", cell_id="a")
    notebook.run("%gpu_pool restart")
    notebook.run(cell)
    notebook.run("rows[0].zero_()")
    assert "reusing 1 of 2" in notebook.run(cell).text
    assert notebook.value("list(r)") == [0, 8]
    notebook.run("%gpu_pool stop")
