"""What commit e259e08 stored opens whole, and is reused. sample_cells.py has the cells that wrote it."""

import json
import re
import shutil
import sys
from importlib import metadata

import pytest

from tests.checkpoint.sample_cells import (
    CHECKPOINTS,
    COMMON,
    FOLDER,
    KEYS,
    LOOPS,
    MODULE,
    MODULE_NAME,
    VALUES,
    WRITTEN_WITH,
)


def release_of(library):
    try:
        return tuple(map(int, metadata.version(library).split(".")[:2]))
    except metadata.PackageNotFoundError:
        return ()


def needs(*libraries):
    for library in libraries:
        if release_of(library) < WRITTEN_WITH[library]:
            pytest.skip(f"needs a {library} that is no older than the one that wrote the sample")


def needs_the_writers_python_and_torch():
    if (sys.version_info[:2], release_of("torch")) != (WRITTEN_WITH["python"], WRITTEN_WITH["torch"]):
        pytest.skip("needs the Python and the torch that wrote the sample")


def prepare(notebook, name):
    """Give the notebook a sample's folder and its definitions, as after a restart."""
    sample = CHECKPOINTS[name]
    if sample.is_exact:
        needs_the_writers_python_and_torch()
    needs(*sample.libraries)
    shutil.copytree(FOLDER / name, notebook.folder / "saved")
    (notebook.folder / f"{MODULE_NAME}.py").write_text(MODULE)
    notebook.run(f"sys.modules.pop({MODULE_NAME!r}, None)\n{COMMON}")
    notebook.run(sample.before)
    return sample


def reuse(notebook, name):
    sample = prepare(notebook, name)
    stdout = notebook.run(sample.cell).stdout
    assert re.findall(r"reusing (\d+) of (\d+)", stdout) == [(str(count),) * 2 for count in sample.counts]
    return sample


def table(notebook, frame):
    return notebook.value(f"{frame}.to_csv(index=False).splitlines()")


@pytest.mark.parametrize("name", LOOPS)
def test_a_loops_records_leave_what_the_plain_loop_leaves(notebook, name):
    sample = reuse(notebook, name)
    replayed = notebook.value(f"repr(({sample.state}))")
    notebook.run("%reset -f")
    for cell in (COMMON, "def work(value): return value", sample.before, sample.cell.partition("\n")[2]):
        notebook.run(cell)
    assert replayed == notebook.value(f"repr(({sample.state}))")


def test_a_loops_metrics_text_and_item_folders(notebook):
    first_loop = prepare(notebook, "loop-values").cell.partition("grid = {}")[0]
    notebook.run(first_loop)
    assert notebook.value("r.logs") == [f"pass {n}\n" for n in (1, 2, 3, 4)]
    assert table(notebook, "r.history().round(2)") == [
        "n,step,loss,epoch,total",
        *("1,0.0,1.0,1.0,", "1,7.5,0.25,,", "1,2.0,,,1.1"),
        *("2,0.0,0.5,2.0,", "2,7.5,0.25,,"),
        *("3,0.0,0.33,3.0,", "3,7.5,0.25,,", "3,2.0,,,4.4"),
        *("4,0.0,0.25,4.0,", "4,7.5,0.25,,", "4,2.0,,,8.8"),
    ]
    notebook.run(
        "%%gpu_map --checkpoint saved --resume\nnotes = []\nfor n in [1, 2, 3, 4]:\n"
        "    notes.append((nbgpu.item().dir / 'note.txt').read_text())"
    )
    assert notebook.value("notes") == ["1", "2", "3", "4"]


@pytest.mark.parametrize("name", VALUES)
def test_a_maps_values_are_as_the_notebook_would_make_them(notebook, name):
    reuse(notebook, name)
    opened = notebook.value("{name: repr(read(name, value)) for name, value in zip(NAMES, r, strict=True)}")
    assert opened == notebook.value("{name: repr(read(name, make(name))) for name in NAMES}")


@pytest.mark.parametrize("name", KEYS)
def test_each_item_finds_its_own_result(notebook, name):
    [count] = reuse(notebook, name).counts
    assert notebook.value("list(r)") == list(range(count))


def test_a_call_is_described_in_the_same_words(notebook):
    """Reuse alone would not show a description that has lost a part, and so misses a change there."""
    needs_the_writers_python_and_torch()
    cell = prepare(notebook, "map-variables").cell
    notebook.run(cell.replace("--seed", "--resume --seed"))  # which writes the description anew
    folders = FOLDER / "map-variables", notebook.folder / "saved"
    old, new = (json.loads((each / "nbgpu-checkpoint.json").read_text()) for each in folders)
    for manifest in (old, new):  # These depend on the libraries that the kernel has loaded.
        state = manifest["details"]["state"]
        manifest["details"]["state"] = {path: text for path, text in state.items() if ": " not in path}
    assert new == old


@pytest.mark.parametrize(
    ("change", "phrase"),
    [("RATE = 0.25", "`RATE` was 0.5"), ("sample_module.FACTOR = 4", "`sample_module.FACTOR` was 3")],
)
def test_a_change_is_still_noticed(notebook, change, phrase):
    cell = prepare(notebook, "map-variables").cell
    notebook.run(change)
    message = notebook.fail(cell).message
    assert "was made by a different call" in message and phrase in message


def open_results(notebook, name):
    notebook.run(f"{COMMON}\nr = pickle.loads({(FOLDER / f'{name}.pkl').read_bytes()})")
    assert notebook.value("type(r) is nbgpu.Results")


def test_results_of_a_map(notebook):
    open_results(notebook, "results-map")
    assert notebook.value("list(r.completed), repr(r[3])") == (
        [0, 3],
        "{'trial': Trial(number=4, size=<Size.SMALL: 1>, notes=[]), 'tensor': tensor([4, 4]), "
        "'array': array([0, 1, 2, 3]), 'worker': WorkerInfo(index=0, count=1, gpu=None, gpus=())}",
    )
    notebook.run("odd, own = r.errors.values()")
    assert (
        notebook.value("type(odd) is Diverged, odd.args[0] == Trial(2), type(own) is nbgpu.WorkerDied")
        == (True,) * 3
    )
    assert notebook.value("repr(odd.args[1])").startswith("<unlocked _thread.lock")
    assert notebook.value("own.__notes__") == ["Raised by item 2 (('c', 3)) in worker 0."]
    assert notebook.value("r.logs") == [f"rate {rate}\n" for rate in (1, 2, 3, 4)]
    assert table(notebook, "r.history()") == [
        "name,rate,step,loss,epoch",
        *("a,1,0,0.5,1", "b,2,0,1.0,2", "c,3,0,1.5,3", "d,4,0,2.0,4"),
    ]
    assert notebook.value("r.to_frame().seconds.gt(0).tolist()") == [True] * 4
    notebook.run("r.retry(lambda pair: pair[0])")
    assert notebook.value("[r[0]['trial'].number, r[1], r[2], r[3]['trial'].number]") == [1, "b", "c", 4]


def test_results_of_a_starmap_still_spread_their_items(notebook):
    open_results(notebook, "results-star")
    assert notebook.value("list(r.retry(lambda a, b: a - b))") == [(3, 1), 1]


def test_results_of_a_loop(notebook):
    open_results(notebook, "results-loop")
    assert notebook.value("r.completed, type(r.errors[1]).__name__, r.logs") == (
        {0: None, 2: None},
        "ZeroDivisionError",
        ["rate 1\n", "rate 0\n", "rate 4\n"],
    )
    assert table(notebook, "r.history()") == [
        "name,rate,step,logged.rate,count",
        *("a,1,0,1.0,", "a,1,1,,1.0", "b,0,0,0.0,", "c,4,0,4.0,", "c,4,1,,2.0"),
    ]


def test_results_of_a_search(notebook):
    open_results(notebook, "results-search")
    assert table(notebook, "r.to_frame(targets=True).drop(columns='seconds')") == [
        "trial,x,value,status,worker",
        *("0,1,0.5,done,0", "1,2,,pruned,0", "2,3,,failed,0"),
    ]
    assert table(notebook, "r.history()") == ["trial,x,step,square", "0,1,0,1", "1,2,0,4", "2,3,0,9"]
    assert notebook.value("repr(r.errors), r.logs") == (
        "{2: Diverged(3)}",
        [f"x is {x}\n" for x in (1, 2, 3)],
    )
    assert "the trials of a search" in notebook.fail("r.retry(print)").message


def test_results_with_an_error_that_holds_its_trial(notebook):
    needs("optuna")
    open_results(notebook, "results-trial")
    notebook.run("import optuna\n[error] = r.errors.values()")
    assert notebook.value(
        "repr(error), isinstance(error.trial, optuna.Trial), isinstance(error.study, optuna.Study)"
    ) == ("Diverged('too far')", True, True)
