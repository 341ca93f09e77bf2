"""What commit fd25ad2 stored about nbgpu's own functions and classes, opened as a user would."""

import pickle
import shutil
import subprocess
import sys

import pytest

import nbgpu
from tests.kernel import ROOT

SAMPLES = ROOT / "tests" / "checkpoint" / "samples"
FUNCTIONS = ["default_pool", "device", "imap", "last", "map", "setup", "spawn", "worker"]

# samples/own-functions-* hold `CELL` from one CPU worker: with nbgpu in a checkout, and installed.
NOTEBOOK = """
import functools, nbgpu
from nbgpu import device, map as inner_map, worker

class Job:
    where = staticmethod(device)

def describe(item, ask=worker):
    return list(inner_map(abs, [-2])), device().type, ask().count, item
ITEMS = [1, device, (nbgpu.worker, 2), functools.partial(nbgpu.map, abs), Job()]
"""
CELL = "%%gpu_map item in ITEMS -o r --checkpoint saved\ndescribe(item)"


def load(name):
    return pickle.loads((SAMPLES / name).read_bytes())


def test_results_with_an_error_that_held_a_lock_and_one_from_the_driver():
    results = load("results-1-odd-errors.pkl")
    odd, refusal = results.errors.values()
    assert results.completed == {0: 10}
    assert type(odd) is ValueError and str(odd).startswith("('x', <unlocked _thread.lock object")
    assert isinstance(refusal, nbgpu.TransferError) and "without NVIDIA's driver" in str(refusal)


def test_results_that_hold_nbgpus_functions():
    results = load("results-1-own-functions.pkl")
    assert list(results) == list(results.to_frame()["item"]) == [getattr(nbgpu, name) for name in FUNCTIONS]


def test_a_pools_status():
    status = load("status-1.pkl")
    assert [(each.index, each.state, each.gpu) for each in status] == [(0, "idle", None)]
    assert "Lasting names: model" in repr(status)


@pytest.mark.parametrize("name", ["results-1-odd-errors.pkl", "results-1-own-functions.pkl", "status-1.pkl"])
def test_a_process_that_has_not_imported_nbgpu_opens(name):
    code = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)))"
    content = (SAMPLES / name).read_bytes()
    done = subprocess.run([sys.executable, "-c", code], input=content, cwd=ROOT, capture_output=True)
    assert int(done.stdout or 0) == len(load(name)), done.stderr


@pytest.mark.parametrize("origin", ["checkout", "installed"])
def test_a_checkpoint_that_uses_nbgpus_functions_is_reused(notebook, origin):
    shutil.copytree(SAMPLES / f"own-functions-{origin}", notebook.folder / "saved")
    notebook.run(NOTEBOOK)
    assert "reusing 5 of 5 results" in notebook.run(CELL).stdout
    assert notebook.value("[value[:3] for value in r]") == [([2], "cpu", 1)] * 5
    assert notebook.value("r[1][3] is device, r[2][3][0] is worker, r[3][3].func is inner_map") == (True,) * 3


@pytest.mark.parametrize("origin", ["checkout", "installed"])
@pytest.mark.parametrize("change", ["inner_map = nbgpu.imap", "def device(): return 0", "Job.where = worker"])
def test_such_a_checkpoint_still_notices_a_change(notebook, origin, change):
    shutil.copytree(SAMPLES / f"own-functions-{origin}", notebook.folder / "saved")
    notebook.run(NOTEBOOK + change)
    assert "was made by a different call" in notebook.fail(CELL).message


@pytest.mark.parametrize("name", ["results-1-odd-errors.pkl", "results-1-own-functions.pkl", "status-1.pkl"])
def test_what_is_stored_now_names_no_private_module(name):
    opened = load(name)
    content = pickle.dumps(opened)
    assert b"nbgpu._" not in content and repr(pickle.loads(content)) == repr(opened)


def test_a_new_checkpoint_holds_nothing_of_nbgpus_inside(notebook):
    notebook.run(NOTEBOOK)
    notebook.run(CELL)
    stored = b"".join(path.read_bytes() for path in (notebook.folder / "saved").rglob("*.*"))
    assert b"nbgpu._" not in stored and b"def device" not in stored
    assert "reusing 5 of 5 results" in notebook.run(CELL).stdout


# samples/logs-1 holds this map with `checkpoint=`, and samples/results-1-logs.pkl its results.
LOGGING = """
def train(lr):
    item = nbgpu.item()
    nbgpu.log(loss=lr / 2, epoch=item.attempt)
    print("rate", lr)
    (item.dir / "notes.txt").write_text(str(lr))
    return 1 / item.attempt
"""


@pytest.mark.parametrize(
    "source",
    ["nbgpu.map(train, [1, 3], retries=1, checkpoint='saved')", "pickle.loads(Path('r.pkl').read_bytes())"],
)
def test_metrics_text_and_attempts(notebook, source):
    shutil.copytree(SAMPLES / "logs-1", notebook.folder / "saved")
    shutil.copy(SAMPLES / "results-1-logs.pkl", notebook.folder / "r.pkl")
    notebook.run(f"import pickle\nfrom pathlib import Path\n{LOGGING}\nr = {source}")
    assert notebook.value("r.history().to_csv(index=False).split(), r.logs") == (
        ["item,attempt,step,loss,epoch", "1,0,0,0.5,0", "1,1,0,0.5,1", "3,0,0,1.5,0", "3,1,0,1.5,1"],
        ["rate 1\n" * 2, "rate 3\n" * 2],
    )
    if "checkpoint" in source:
        notebook.run("r.retry(lambda _: (nbgpu.item().dir / 'notes.txt').read_text(), only=[1])")
        assert notebook.value("list(r)") == [1, "3"]
