"""The summary's line for a call that left the GPU mostly idle, with real workers on one made-up GPU."""

import pytest

from tests.kernel import IMPORT_FAKE_NVML, Notebook
from tests.stories import inside

ADVICE = "The GPU was mostly idle. `%gpu_pool --per-gpu auto` runs several items on it at once."
MACHINE = f"""
import os, pathlib, pynvml
{inside.POOLS_WITHOUT_TORCH}
{inside.REDRAW_AT_ONCE}
{inside.idle_gpu_advice_after(0.2)}
{inside.cores(4)}
(card,) = fake_nvml.install(1)
card.load, looks = 5, []

def count_looks(device, rates=pynvml.nvmlDeviceGetUtilizationRates):
    looks.append(device.load)
    if len(looks) > 16:
        pathlib.Path("watched").touch()
    return rates(device)

def hold(size):
    "Start the workers, and have each hold that much GPU memory."
    nbgpu.map(abs, [0], quiet=True)
    card.processes.update((worker.pid, size) for worker in nbgpu.default_pool().status())
    looks.clear()
    pathlib.Path("watched").unlink(missing_ok=True)

pynvml.nvmlDeviceGetUtilizationRates = count_looks
"""
SWEEP = """%%gpu_map i in range(400) -o r
if not os.path.exists("watched"):
    __import__("time").sleep(0.05)
i"""


@pytest.fixture(scope="module")
def one_gpu(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("idle"), {"CUDA_VISIBLE_DEVICES": None})
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(one_gpu):
    one_gpu.run(f"%gpu_pool stop\nimport nbgpu\n{IMPORT_FAKE_NVML}{MACHINE}\n%gpu_pool --per-gpu 1")
    return one_gpu


def summary(notebook):
    cell = notebook.run(SWEEP)
    assert notebook.value("list(r) == list(range(400))")
    assert cell.displays[-1]["text/plain"].startswith("Done in")
    return cell.displays[-1]


def test_a_long_call_that_left_the_gpu_idle_ends_with_one_line_about_auto(notebook):
    notebook.run("hold(2**30)")
    shown = summary(notebook)
    assert shown["text/plain"].splitlines()[-1] == ADVICE
    assert shown["text/html"].count("--per-gpu auto") == 1


@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("hold(2**30)\ncard.load = 90", id="a busy GPU"),
        pytest.param("hold(2**30)\ncard.load = 0", id="items that leave the GPU alone"),
        pytest.param("hold(0)", id="another program's load"),
        pytest.param("hold(10 * 2**30)", id="no spare memory"),
        pytest.param(f"hold(2**30)\n{inside.cores(1)}", id="no spare core"),
        pytest.param(f"hold(2**30)\n{inside.idle_gpu_advice_after(600)}", id="a short call"),
        pytest.param("%gpu_pool --per-gpu 2\nhold(2**30)", id="a GPU that is shared already"),
        pytest.param(
            f"{inside.cores(1)}\n%gpu_pool --per-gpu auto\nhold(2**30)\n{inside.cores(4)}",
            id="auto that has stayed at one",
        ),
        pytest.param(
            "get_ipython().run_cell_magic('gpu_all', '', 'shard = 1')\nhold(2**30)", id="names of %%gpu_all"
        ),
    ],
)
def test_it_says_nothing_where_more_workers_would_not_help(notebook, cell):
    notebook.run(cell)
    assert "--per-gpu" not in summary(notebook)["text/plain"]


def test_a_quiet_call_does_not_look_at_the_gpu(notebook):
    notebook.run("hold(2**30)")
    cell = notebook.run("%%gpu_map i in range(8) -o r --quiet\n__import__('time').sleep(0.05)\ni")
    assert (cell.displays, cell.text, notebook.value("looks")) == ([], "", [])
