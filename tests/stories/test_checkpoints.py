"""Checkpoints as a user meets them, in real kernels with real workers."""

import shutil

import pytest

from tests.checkpoint.test_samples import BODY, ITEMS, NOTEBOOK, SAMPLES
from tests.kernel import is_running, wait_until

# Items leave a trace in a file, and wait or fail by files, since a variable would change the recipe.
HELPERS = """
import os, time
import nbgpu

def note(item):
    with open("ran", "a") as file:
        file.write(f"{item}\\n")

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


def ran(notebook):
    """The items that have run since the last look."""
    path = notebook.folder / "ran"
    items = sorted(map(int, path.read_text().split())) if path.exists() else []
    path.unlink(missing_ok=True)
    return items


def saved(notebook):
    return list(notebook.folder.glob("saved/results-*/*.pkl"))


@pytest.fixture
def notebook(notebook):
    notebook.run(HELPERS)
    return notebook


@pytest.fixture
def restart(light_notebook, pool_options):
    def start():
        kernel = light_notebook()
        kernel.run(f"{HELPERS}\n%gpu_pool {pool_options}")
        return kernel

    return start


def test_a_second_run_does_only_the_new_items(notebook):
    cell = "%%gpu_map i in {} -o r --checkpoint saved\nnote(i)\ni * i"
    notebook.run(cell.format([1, 2, 3]))
    assert (ran(notebook), len(saved(notebook))) == ([1, 2, 3], 3)
    second = notebook.run(cell.format([3, 4, 1, 1]))
    assert (ran(notebook), notebook.value("list(r)")) == ([1, 4], [9, 16, 1, 1])
    [line] = [line for line in second.text.splitlines() if str(notebook.folder / "saved") in line]
    assert "2" in line.replace(str(notebook.folder), "").split()
    notebook.run(cell.format([4, 2]))
    assert (ran(notebook), notebook.value("r.completed")) == ([], {0: 16, 1: 4})


def test_the_function_form_takes_several_iterables(notebook):
    notebook.run("from pathlib import Path\ndef power(a, b):\n    note(a)\n    return a ** b")
    assert notebook.value("list(nbgpu.map(power, [2, 3], [2, 2], checkpoint=Path('saved')))") == [4, 9]
    assert notebook.value("list(nbgpu.map(power, [2, 3], [2, 3], checkpoint='saved'))") == [4, 27]
    assert ran(notebook) == [2, 3, 3]
    assert "the function" in notebook.fail("nbgpu.map(pow, [2], [2], checkpoint='saved')").message


@pytest.mark.parametrize(
    ("edit", "body", "named"),
    [
        ("", "scaled(i) + 1", "+ scaled(i) + 1"),
        ("SCALE = 3", "scaled(i)", "`SCALE` was 2 and is now 3"),
        ("def scaled(i):\n    note(i)\n    return SCALE + i", "scaled(i)", "`scaled` changed"),
    ],
)
def test_changed_code_is_refused_until_resumed(notebook, edit, body, named):
    notebook.run("SCALE = 2\ndef scaled(i):\n    note(i)\n    return SCALE * i")
    notebook.run("%%gpu_map i in [5] -o r --checkpoint saved\nscaled(i)")
    ran(notebook)
    notebook.run(edit)
    refused = notebook.fail(f"%%gpu_map i in [5, 1] -o r --checkpoint saved\n{body}")
    assert named in refused.message and "--resume" in refused.message
    assert (ran(notebook), notebook.value("list(r)")) == ([], [10])
    notebook.run(f"%%gpu_map i in [5, 1] -o r --checkpoint saved --resume\n{body}")
    assert (ran(notebook), notebook.value("list(r)")) == ([1], [10, 3])
    notebook.run(f"%%gpu_map i in [5, 1] -o r --checkpoint saved\n{body}")
    assert (ran(notebook), notebook.value("list(r)")) == ([], [10, 3])


def test_failures_and_damaged_results_run_again(notebook):
    cell = "%%gpu_map i in range(3) -o r --checkpoint saved --keep-going\nnote(i)\ni or len(open('f').read())"
    notebook.run(cell)
    assert (ran(notebook), len(saved(notebook))) == ([0, 1, 2], 2)
    (notebook.folder / "f").write_text("mended")
    saved(notebook)[0].write_bytes(b"")
    assert "will run again" in notebook.run(cell).stderr
    assert ran(notebook) in ([0, 1], [0, 2])
    assert notebook.value("list(r)") == [6, 1, 2]


def test_what_a_retry_adds_is_saved(notebook):
    cell = "%%gpu_map i in range(2) -o r --checkpoint saved --keep-going\nnote(i)\ni or len(open('f').read())"
    notebook.run(cell)
    (notebook.folder / "f").write_text("mended")
    notebook.run("r.retry()")
    ran(notebook)
    notebook.run(cell)
    assert (ran(notebook), notebook.value("list(r)")) == ([], [6, 1])


def test_what_resume_takes_from_memory_is_saved(notebook):
    notebook.run("%%gpu_map i in range(3) -o r --keep-going\n6 // i")
    notebook.run("%%gpu_map i in range(3) -o r --resume --checkpoint saved\nnote(i)\ni")
    notebook.run("del r")
    notebook.run("%%gpu_map i in range(3) -o r --checkpoint saved\nnote(i)\ni")
    assert (ran(notebook), notebook.value("list(r)")) == ([0], [0, 6, 3])


def test_a_resumed_run_draws_what_an_unbroken_one_does(notebook):
    notebook.run("import random, numpy as np, torch")
    seed = "random.seed({0}); np.random.seed({0}); torch.manual_seed({0})"
    cell = "%%gpu_map i in range({}) -o r {}\nrandom.random(), np.random.rand(), torch.rand(1).item()"
    notebook.run(seed.format(0))
    notebook.run(cell.format(4, ""))
    unbroken = notebook.value("list(r)")
    notebook.run(seed.format(0))
    notebook.run(cell.format(2, "--checkpoint saved"))
    notebook.run(seed.format(1))
    notebook.run(cell.format(4, "--checkpoint saved"))
    assert notebook.value("list(r)") == unbroken
    assert "the seed differs" in notebook.fail(cell.format(4, "--checkpoint saved --seed 5")).message


def test_a_folder_that_cannot_be_written_is_refused_before_anything_runs(notebook):
    (notebook.folder / "saved").write_text("mine")
    cell = notebook.fail("%%gpu_map i in range(2) --checkpoint saved\nnote(i)")
    assert "cannot be written" in cell.message
    assert (ran(notebook), (notebook.folder / "saved").read_text()) == ([], "mine")


def test_a_full_disk_keeps_the_results_in_memory(notebook):
    cell = "%%gpu_map i in range({}) -o r --checkpoint saved\nnote(i)\ni * 10"
    notebook.run(cell.format(1))
    notebook.run("from unittest import mock\nfull = mock.patch('os.fsync', side_effect=OSError(28, 'full'))")
    ran(notebook)
    try:
        notebook.run("full.start()")
        failed = notebook.fail(cell.format(3))
    finally:
        notebook.run("full.stop()")
    assert "the disk is full" in failed.message
    items = ran(notebook)
    assert items and notebook.value("r.completed") == {i: i * 10 for i in [0, *items]}
    assert len(saved(notebook)) == 1


def test_an_interrupt_keeps_what_had_finished(notebook):
    cell = "%%gpu_map i in range(4) -o r --checkpoint saved\nnote(i)\nif i >= 2: wait_for('go')\ni"
    running = notebook.start(cell)
    wait_until(lambda: len(saved(notebook)) == 2)
    notebook.interrupt()
    assert notebook.finish(running).error == "KeyboardInterrupt"
    (notebook.folder / "go").touch()
    notebook.run(cell)
    assert notebook.value("list(r)") == [0, 1, 2, 3]
    assert [i for i in ran(notebook) if i < 2] == [0, 1]


def test_a_background_call_saves_while_the_notebook_is_idle(notebook):
    notebook.run("%%gpu_map i in range(3) -o job --checkpoint saved --background\nwait_for('go')\ni")
    (notebook.folder / "go").touch()
    wait_until(lambda: len(saved(notebook)) == 3)
    assert notebook.value("list(job.result())") == [0, 1, 2]


def test_killing_the_notebook_loses_only_the_running_items(restart):
    definitions = """
import dataclasses
@dataclasses.dataclass
class Score:
    value: int
def score(i):
    note(i)
    if i >= 40:
        wait_for("go")
    return Score(i)
"""
    cell = "%%gpu_map i in range(60) -o r --checkpoint saved\nscore(i)"
    first = restart()
    first.run(definitions)
    first.start(cell)
    trace = first.folder / "ran"
    wait_until(lambda: trace.exists() and {"40", "41"} <= set(trace.read_text().split()))
    workers = first.descendants()
    first.process.kill()
    wait_until(lambda: not any(map(is_running, workers)))
    ran(first)
    (first.folder / "go").touch()

    second = restart()
    second.run("'the cells have other numbers now'")
    second.run(definitions)
    second.run(cell)
    assert ran(second) == list(range(40, 60))
    assert second.value("list(r) == [Score(i) for i in range(60)]")


def test_two_notebooks_can_use_one_folder_at_once(notebook, restart):
    other = restart()
    cell = (
        "%%gpu_map i in range(30) -o r --checkpoint saved\nnote(i)\nopen(f'{os.getpid()}.pid', 'w').close()\n"
    )
    cell += "wait_for('go')\nbytes([i]) * 100_000"
    running = [(kernel, kernel.start(cell)) for kernel in (notebook, other)]
    wait_until(lambda: len(list(notebook.folder.glob("*.pid"))) == 4)
    (notebook.folder / "go").touch()
    assert [kernel.finish(call).error for kernel, call in running] == [None, None]
    ran(notebook)
    notebook.run(cell)
    assert ran(notebook) == []
    assert notebook.value("list(r) == [bytes([i]) * 100_000 for i in range(30)]")


def test_a_class_defined_in_the_body_comes_back(notebook):
    cell = (
        "%%gpu_map i in range(2) -o r --checkpoint saved\nnote(i)\nclass A:\n    def f(self): return 7\nA()"
    )
    notebook.run(cell)
    notebook.run(cell)
    assert (ran(notebook), notebook.value("[a.f() for a in r]")) == ([0, 1], [7, 7])
    assert not any(b"nbgpu._" in path.read_bytes() for path in notebook.folder.glob("saved/*/*.pkl"))


@pytest.mark.parametrize(
    "cell",
    [
        "%%gpu_map i in range({}) -o r --checkpoint saved --resume\nnote(i)\nclass A:\n    k = i\nA()",
        "%%gpu_map --checkpoint saved --resume\nr = []\nfor i in range({}):\n"
        "    note(i)\n    class A:\n        k = i\n    r.append(make(A))",
    ],
    ids=["heading", "loop"],
)
def test_each_items_class_is_its_own_whatever_the_notebook_has_under_that_name(notebook, cell):
    notebook.run("def make(cls): return cls()\nclass A:\n    k = 2")
    for count, before in [(3, ""), (5, ""), (5, "class A:\n    k = -1"), (5, "del A")]:
        notebook.run(f"r = None\ndel r\n{before}")  # Only the folder has the values.
        notebook.run(cell.format(count))
        assert notebook.value("[a.k for a in r]") == list(range(count))
    assert ran(notebook) == [0, 1, 2, 3, 4]


def test_a_cell_reuses_the_sample_folder(notebook):
    shutil.copytree(SAMPLES / "format-1", notebook.folder / "saved")
    before = {path: path.stat().st_mtime_ns for path in saved(notebook)}
    notebook.run(f"{NOTEBOOK}\nitems = {ITEMS}")
    notebook.run(f"%%gpu_map item in items -o r --checkpoint saved\n{BODY}")
    assert notebook.value("r[0] == Trial(6), r[1]['half'].tolist(), r[3]") == (True, [0, 1, 2], [7, 0.5])
    assert {path: path.stat().st_mtime_ns for path in saved(notebook)} == before


@pytest.mark.gpu
def test_cuda_results_come_back_where_asked_and_without_a_gpu(notebook, new_notebook):
    cell = "%%gpu_map i in range(2) -o r --checkpoint saved {}\nnote(i)\ntorch.full([2], i).cuda()"
    without_gpu = new_notebook(CUDA_VISIBLE_DEVICES="")
    for kernel, option, kind in [
        (notebook, "", "cuda"),
        (notebook, "", "cuda"),
        (notebook, "--to cpu", "cpu"),
        (without_gpu, "", "cpu"),
    ]:
        kernel.run(f"{HELPERS}\nimport torch")
        kernel.run(cell.format(option))
        assert kernel.value("[(t.device.type, t.tolist()) for t in r]") == [(kind, [0, 0]), (kind, [1, 1])]
    assert ran(notebook) == [0, 1]


@pytest.mark.gpu
def test_saved_and_new_cuda_results_are_never_a_mix(notebook):
    cell = "%%gpu_map i in range({}) -o r --checkpoint saved\nnote(i)\ntorch.full([8 << 20], i).cuda()"
    notebook.run("import torch\nfrom unittest import mock")
    notebook.run("room_for_two = mock.patch('torch.cuda.mem_get_info', return_value=(640 << 20, 0))")
    try:
        notebook.run("room_for_two.start()")
        for count, kind in [(2, "cuda"), (2, "cuda"), (3, "cpu"), (3, "cpu"), (4, "cpu")]:
            notebook.run("torch.cuda.empty_cache()")
            warnings = notebook.run(cell.format(count)).text.count("are on the host")
            assert notebook.value("[(t.device.type, int(t[0])) for t in r]") == [
                (kind, i) for i in range(count)
            ]
            assert warnings == (kind == "cpu")
        assert ran(notebook) == [0, 1, 2, 3]
        for count, kind in [(1, "cuda"), (6, "cpu"), (7, "cpu")]:
            notebook.run("torch.cuda.empty_cache()")
            notebook.run(cell.format(count).replace("-o r --checkpoint saved", "-o kept --resume"))
            assert notebook.value("[(t.device.type, int(t[0])) for t in kept]") == [
                (kind, i) for i in range(count)
            ]
    finally:
        notebook.run("room_for_two.stop()")


@pytest.mark.parametrize(
    ("make", "old", "new", "use", "named"),
    [
        (
            "nn.Sequential(nn.Linear(2, 2), nn.Dropout({}))",
            0.1,
            0.5,
            "V[1].p",
            "['1'].p` was 0.1 and is now 0.5",
        ),
        ("nn.Sequential(nn.{}())", "ReLU", "GELU", "str(V)", "was torch.ReLU and is now torch.GELU"),
        ("slice(0, {})", 2, 5, "'abcdefg'[V]", "was [0, 2, None] and is now [0, 5, None]"),
        ("np.dtype('{}')", "f4", "f8", "V.itemsize", "`V(...)`"),
        ("re.compile('{}')", "a+", "b+", "V.pattern", "`V(...)`"),
        ("collections.deque([{}])", 1, 2, "V[0]", "was [1] and is now [2]"),
        ("collections.UserDict(lr={})", 1, 2, "V['lr']", "`V.data['lr']` was 1"),
        ("dict(ids=[list(range(9000)) for _ in range(6)], lr={})", 1, 2, "V['lr']", "`V['lr']` was 1"),
        ("type('CFG', (), dict(cut=slice({})))", 1, 2, "'abc'[V.cut]", "`CFG.cut(...)`"),
    ],
)
def test_a_changed_setting_is_noticed_inside_any_object(notebook, make, old, new, use, named):
    cell = f"%%gpu_map i in [0] -o r --checkpoint saved\nnote(i)\n{use}"
    notebook.run("import collections, re, numpy as np\nfrom torch import nn")
    for _ in range(2):
        notebook.run(f"V = {make.format(old)}")
        assert "Warning" not in notebook.run(cell).text
    assert ran(notebook) == [0]
    notebook.run(f"V = {make.format(new)}")
    assert named in notebook.fail(cell).message


def test_a_change_that_may_be_no_setting_gives_a_warning_until_it_is_accepted(notebook):
    cell = "%%gpu_map i in [0] -o r --checkpoint saved{}\nweights[i]"
    notebook.run("import numpy as np\nweights = np.array([1, 2])")
    notebook.run(cell.format(""))
    notebook.run("weights[0] = 5")
    assert "`weights` has changed since the checkpoint" in notebook.run(cell.format("")).stderr
    assert (
        "has changed" not in notebook.run(cell.format(" --resume")).text + notebook.run(cell.format("")).text
    )


@pytest.mark.slow
def test_models_and_data_that_are_made_anew_after_a_restart_are_no_change(restart):
    for reused in (0, 2):
        kernel = restart()
        kernel.run("""
import logging, numpy as np, pandas as pd, torch
from sklearn.pipeline import make_pipeline
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
net = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
optimizer, pipeline = torch.optim.Adam(net.parameters()), make_pipeline(StandardScaler(), Ridge())
loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(2000, 4)), shuffle=True)
frame, tags, log = pd.DataFrame(np.random.rand(2000, 2)), {"a", "b", "c"}, logging.getLogger("mine")""")
        body = "len([net, optimizer, pipeline, loader, frame, tags, log])"
        text = kernel.run(f"%%gpu_map i in range(2) -o r --checkpoint saved\n{body}").text
        assert f"reusing {reused} of 2" in text and "has changed" not in text


@pytest.mark.parametrize("use", ["train(i)", "models.train(i)"])
@pytest.mark.parametrize(("old", "new"), [("i * RATE", "i + RATE * 2"), ("RATE = 1", "RATE = 200")])
def test_an_edit_is_noticed_in_what_the_call_reaches_of_a_local_module(notebook, write, use, old, new):
    source = "RATE = 1\ndef plot(): pass\ndef step(i): return i * RATE\ndef train(i): return step(i)\n"
    cell = f"%%gpu_map i in [1] -o r --checkpoint saved\n{use}"

    def save_and_run(text):
        write("models", text)
        notebook.run("import models\nimportlib.reload(models)\nfrom models import train")
        return notebook.attempt(cell)

    assert save_and_run(source).error is None
    assert "reusing 1 of 1" in save_and_run("# Models\n" + source.replace("pass", "print()")).text
    assert "`models." in save_and_run(source.replace(old, new)).message


def test_an_edited_setup_cell_is_noticed_if_the_call_uses_it(notebook, forget):
    cell = "%%gpu_map i in [1] -o r --checkpoint saved\nscale * i"
    notebook.run("BASE = 1")
    notebook.run("%%gpu_setup\nscale = BASE * 2")
    notebook.run(cell)
    notebook.run("%%gpu_setup\nunrelated = 1")
    assert "reusing 1 of 1" in notebook.run(cell).text
    notebook.run("%%gpu_setup\nscale = BASE * 3")
    assert "+ scale = BASE * 3" in notebook.fail(cell).message
    notebook.run("BASE = 5")
    notebook.run("%%gpu_setup\nscale = BASE * 2")
    assert "`BASE` of setup step 1 was 1 and is now 5" in notebook.fail(cell).message


def test_results_without_their_manifest_are_no_new_folder(notebook):
    notebook.run("nbgpu.map(note, range(2), checkpoint='saved')")
    (notebook.folder / "saved" / "nbgpu-checkpoint.json").unlink()
    assert "json is missing" in notebook.fail("nbgpu.map(note, range(3), checkpoint='saved')").message
    notebook.run("nbgpu.map(note, range(3), checkpoint='saved', resume=True)")
    assert ran(notebook) == [0, 1, 2]


def test_a_function_that_has_not_been_defined_again_is_named(notebook):
    cell = "%%gpu_map i in range(2) -o r --checkpoint saved\nnote(i)"
    notebook.run(cell)
    notebook.run("del note")
    assert "`note` is not defined" in notebook.fail(cell).message


def test_a_scripted_module_is_saved(notebook):
    cell = "%%gpu_map i in [2] -o r --checkpoint saved\nnote(i)\ntorch.jit.script(torch.nn.Linear(i, 1))"
    notebook.run("import torch")
    notebook.run(cell)
    first = notebook.value("r[0](torch.ones(2)).item()")
    notebook.run(cell)
    assert (notebook.value("r[0](torch.ones(2)).item()"), ran(notebook)) == (first, [2])


def test_what_a_library_keeps_for_itself_is_no_change(notebook):
    cell = "%%gpu_map i in [0] -o r --checkpoint saved\ntool.model.eval()\ni"
    notebook.run("""
import collections, torch
tool = collections.UserDict()
tool.model, tool.call_count, tool._object_hash, tool.cache = torch.nn.Dropout(), 0, 1, {}""")
    notebook.run(cell)
    notebook.run("tool.model.eval()\ntool.call_count, tool._object_hash, tool.cache['seen'] = 1, 2, 3")
    assert notebook.run(cell).stdout.splitlines() == [
        f"nbgpu: reusing 1 of 1 results from {notebook.folder / 'saved'}"
    ]
