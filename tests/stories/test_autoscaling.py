"""`--per-gpu auto`, with real workers on one made-up GPU."""

import pytest

from tests.kernel import IMPORT_FAKE_NVML, Notebook, wait_until
from tests.stories import inside

MACHINE = f"""
{inside.POOLS_WITHOUT_TORCH}
(card,) = fake_nvml.install(1)
{inside.cores(4)}
%gpu_pool --per-gpu auto
"""
OUT_OF_MEMORY = "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')"


@pytest.fixture(scope="module")
def one_gpu(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("auto"), {"CUDA_VISIBLE_DEVICES": None})
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(one_gpu, tmp_path):
    one_gpu.folder = tmp_path
    one_gpu.run(f"%gpu_pool stop\n{IMPORT_FAKE_NVML}{MACHINE}")
    return one_gpu


def workers(notebook):
    return notebook.value("len(nbgpu.default_pool().status())")


def run_until(notebook, marks, body, mark):
    """Items take as long as the body says until it has left that mark, and no time after that."""
    notebook.run(f"%%gpu_map i in range(2000) -o r\nif count({mark!r}):\n    return i\n{body}\ni")
    assert marks.count(mark) and notebook.value("list(r) == list(range(2000))")


def grow(notebook, marks):
    body = "time.sleep(0.1)\nif nbgpu.worker().index == 3: mark('grown')"
    run_until(notebook, marks, body, "grown")
    wait_until(
        lambda: notebook.value("[each.state for each in nbgpu.default_pool().status()]") == ["idle"] * 4
    )


def test_it_grows_while_that_pays_and_new_workers_have_the_setup(notebook, marks):
    notebook.run("%%gpu_setup\nmodel = 'loaded'")
    assert workers(notebook) == 1
    grow(notebook, marks)
    notebook.run("%%gpu_all -o r\nmodel, nbgpu.worker().count, nbgpu.worker().gpu")
    assert notebook.value("list(r)") == [("loaded", 4, 0)] * 4


def test_an_idle_gpu_gets_all_its_workers_at_once(notebook, marks):
    notebook.run(f"%gpu_pool stop\n{inside.cores(6)}\n%gpu_pool --per-gpu auto")
    body = "time.sleep(0.1)\nif nbgpu.worker().count > 1: mark(f'among {nbgpu.worker().count}')"
    run_until(notebook, marks, body, "among 6")
    assert not marks.count("among 4")


def test_a_new_worker_takes_no_item_until_it_has_what_the_first_one_had_to_import(notebook, marks):
    (notebook.folder / "slow_part.py").write_text("import os\nMODE = os.environ['SLOW_PART']")
    notebook.run(f"%%gpu_setup\n{inside.slow_hidden_imports('slow_part')}")
    notebook.run(f"import sys\nsys.path.append({str(notebook.folder)!r})\nos.environ['SLOW_PART'] = 'set'")
    body = """time.sleep(0.1)
if nbgpu.worker().index == 0:
    __import__("slow_part")
else:
    assert sys.modules["slow_part"].MODE == "set"
    mark("joined")"""
    run_until(notebook, marks, body, "joined")


def test_it_goes_back_when_the_workers_only_slow_each_other(notebook, marks):
    body = """time.sleep(0.05 * nbgpu.worker().count ** 1.5)
if nbgpu.worker().count > 1:
    mark("grown")
elif count("grown"):
    mark("back")"""
    run_until(notebook, marks, body, "back")
    assert workers(notebook) == 1


def test_it_adds_no_worker_to_a_full_gpu_or_beside_names_that_it_would_lack(notebook, marks):
    cell = "%%gpu_map i in range(400) -o r\ntime.sleep(0.1 * (i < 6))\nnbgpu.worker().count"
    notebook.run("card.processes[1] = card.total - 2**29")
    notebook.run(cell)
    assert notebook.value("set(r)") == {1}
    notebook.run("card.processes.clear()")
    notebook.run("%%gpu_all\nshard = 1")
    notebook.run(cell)
    assert notebook.value("set(r)") == {1}


def test_an_item_that_runs_out_of_memory_runs_again_with_fewer_neighbours(notebook, marks):
    grow(notebook, marks)
    cell = notebook.run(f"%%gpu_map i in range(8) -o r\nif nbgpu.worker().count > 2:\n    {OUT_OF_MEMORY}\ni")
    assert (notebook.value("list(r)"), workers(notebook)) == (list(range(8)), 2)
    assert "failed" not in cell.text

    notebook.run("card.processes[os.getpid()] = 3 * 2**30")
    cell = notebook.fail(f"%%gpu_map i in range(1)\nmark(f'among {{nbgpu.worker().count}}')\n{OUT_OF_MEMORY}")
    assert (marks.count("among 2"), marks.count("among 1")) == (1, 1)
    assert cell.error == "RuntimeError" and "this notebook" in cell.traceback + cell.text


def test_a_call_on_every_worker_waits_while_a_map_makes_room_and_then_gets_them_all(notebook, marks):
    grow(notebook, marks)
    notebook.run(f"""%%gpu_map i in range(8) -o job --background
mark("running"), until("go")
if nbgpu.worker().count > 1:
    {OUT_OF_MEMORY}
i""")
    marks.wait("running", 4)
    cell = notebook.start("%%gpu_all -o r\nmark('met'), until('met', 4)\nnbgpu.worker().index")
    notebook.wait_for(lambda: cell.displays)
    marks.set("go")
    assert notebook.finish(cell).error is None
    assert notebook.value("list(job.result()), list(r)") == (list(range(8)), [0, 1, 2, 3])


def test_an_added_worker_that_cannot_start_does_not_cost_the_call(notebook, marks):
    notebook.run(f"%%gpu_setup\nif nbgpu.worker().index:\n    mark('refused')\n    {OUT_OF_MEMORY}")
    run_until(
        notebook,
        marks,
        "time.sleep(0.1)\nif count('refused') and nbgpu.worker().count == 1: mark('back')",
        "back",
    )


def test_a_gpu_without_memory_figures_gets_as_many_workers_as_the_hosts_memory_holds(notebook, marks):
    notebook.run(f"""%gpu_pool stop
import pynvml
pynvml.nvmlDeviceGetMemoryInfo = fake_nvml.refuse
{inside.free_host_memory(2**29)}
%gpu_pool --per-gpu auto""")
    notebook.run("%%gpu_map i in range(400) -o r\ntime.sleep(0.1 * (i < 6))\nnbgpu.worker().count")
    assert notebook.value("set(r)") == {1}
    notebook.run(inside.free_host_memory(2**33))
    grow(notebook, marks)


def test_a_gpu_that_takes_only_one_process_costs_no_item(notebook, marks):
    body = """time.sleep(0.1)
if nbgpu.worker().index:
    mark("refused")
    raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
if count("refused") and nbgpu.worker().count == 1:
    mark("back")"""
    run_until(notebook, marks, body, "back")
