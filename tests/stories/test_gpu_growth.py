"""The default pool on a real GPU: it starts late, grows, and leaves the memory to others."""

import contextlib
import subprocess
import sys
import time

import pynvml
import pytest

from tests.kernel import Notebook, wait_until

pytestmark = [pytest.mark.gpu, pytest.mark.local]


def processes_on_the_gpu():
    pynvml.nvmlInit()
    return len(pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0)))


def share_of(pid):
    """The percent of the last second in which a process has computed."""
    pynvml.nvmlInit()
    handle, since = pynvml.nvmlDeviceGetHandleByIndex(0), int((time.time() - 1) * 1e6)
    with contextlib.suppress(pynvml.NVMLError):  # There is no sample yet.
        return sum(
            each.smUtil for each in pynvml.nvmlDeviceGetProcessUtilization(handle, since) if each.pid == pid
        )
    return 0


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("growth"))
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(kernel, tmp_path):
    kernel.folder = tmp_path
    kernel.run("import torch")
    return kernel


def test_a_library_that_starts_cuda_as_it_is_imported_is_left_to_the_workers(notebook, tmp_path):
    (site := tmp_path / "site-packages").mkdir()
    (site / "eager.py").write_text("import os, torch\nPID, ONE = os.getpid(), torch.ones(1, device='cuda')")
    (site / "asking.py").write_text("import os, torch\nPID, HAS = os.getpid(), torch.cuda.is_available()")
    before = processes_on_the_gpu()
    notebook.run(
        f"import nbgpu, os, sys\nsys.path.append({str(site)!r})\nimport eager, asking\n%gpu_pool start"
    )
    wait_until(lambda: processes_on_the_gpu() == before + 1)
    notebook.run(
        "r = nbgpu.map(lambda i: (eager.ONE.item(), eager.PID, asking.PID, asking.HAS, os.getpid()), [0])"
    )
    one, eager, asking, has_gpu, worker = notebook.value("r[0]")
    assert (one, has_gpu) == (1, True) and eager == asking == worker


def test_the_workers_of_a_first_call_have_started_cuda_before_their_items(notebook, marks):
    notebook.run("""%gpu_pool stop
import nbgpu, time
torch.ones(1, device="cuda")
class SlowToSend:
    def __reduce__(self):
        time.sleep(0.3)
        return int, ()""")
    notebook.run("""%%gpu_map item in [SlowToSend() for _ in range(3)] -o r
mark("begun"), until("begun", 3)
torch._C._cuda_hasPrimaryContext(0)""")
    assert notebook.value("list(r)") == [True] * 3


def test_the_next_cell_has_the_memory_that_the_grown_pool_held(notebook, marks):
    notebook.run("""free = torch.cuda.mem_get_info()[0]
weights = torch.ones(free // 8, dtype=torch.uint8, device="cuda")
def work(i):
    mark("begun"), until("begun", 3)
    return weights[i].item() + i
r = []""")
    notebook.run("""%%gpu_map --strict
for i in range(3):
    r.append(work(i))
size = len(torch.empty(int(free * 0.8), dtype=torch.uint8, device="cuda"))""")
    assert notebook.value("r") == [1, 2, 3]
    notebook.run("import gc; del weights; gc.collect(); torch.cuda.empty_cache()")


def test_items_that_need_the_whole_gpu_only_later_all_finish(notebook, marks):
    notebook.run("size = int(torch.cuda.mem_get_info()[0] * 0.7)")
    notebook.run("""%%gpu_map i in range(3) -o r
mark("begun"), until("begun", 3)
held = torch.empty(size, dtype=torch.uint8, device="cuda"); time.sleep(0.3)
i""")
    assert notebook.value("list(r)") == [0, 1, 2] and marks.count("begun") > 3


def test_bookkeeping_gets_the_memory_that_added_workers_hold(notebook, marks):
    notebook.run("""size = int(torch.cuda.mem_get_info()[0] * 0.2)
def work(i):
    held = torch.empty(size, dtype=torch.uint8, device="cuda")
    mark("begun"), until("begun", 3), time.sleep(0.5 * i)
    return i
large = torch.zeros(1, dtype=torch.uint8, device="cuda")""")
    notebook.run("""%%gpu_map --strict
for i in range(3):
    y = work(i)
    large = torch.tile(large[:1] + y, [3 * size * (i == 0) + 1])""")
    assert notebook.value("large.tolist()") == [3] and marks.count("begun") > 3
    notebook.run("torch.cuda.empty_cache()")


def test_it_does_not_grow_while_another_program_computes(notebook, marks):
    code = "import torch\nx = torch.ones(64, 64).cuda(); print(flush=True)\nwhile True: (x @ x).sum().item()"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            wait_until(lambda: share_of(other.pid) > 15)
            notebook.run("%%gpu_map i in range(400) -o r\ntime.sleep(0.1 * (i < 20))\nnbgpu.worker().count")
        finally:
            other.kill()
    assert notebook.value("set(r)") == {1}
