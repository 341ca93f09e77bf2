"""Files that released versions wrote. They must open for ever, so never write them again."""

import pickle
import shutil
import sys
from pathlib import Path

import pytest
import torch

import nbgpu
from nbgpu._checkpoint import Checkpoint, recipe
from nbgpu._code.body import compile_body
from nbgpu._util.errors import Warning

SAMPLES = Path(__file__).parent / "samples"

# samples/format-1 holds `BODY` for each of `ITEMS`. Python 3.11 and torch 2.13 wrote it, with the
# tensors marked as on cuda:1.
NOTEBOOK = """
import dataclasses, enum, pathlib
import numpy as np
import torch

SCALE = 2

class Size(enum.Enum):
    SMALL = 1

@dataclasses.dataclass
class Trial:
    number: int
    size: Size = Size.SMALL

    def doubled(self):
        return self.number * SCALE

def measure(item, offset=0.5):
    if isinstance(item, Trial):
        return Trial(item.doubled())
    if isinstance(item, torch.Tensor):
        return {"half": item.to(torch.bfloat16), "weight": torch.nn.Parameter(item * offset)}
    return item * SCALE if isinstance(item, np.ndarray) else [item, offset]
"""
BODY = "measure(item)\n"
ITEMS = """[
    Trial(3), torch.arange(3.0), np.arange(3, dtype="i8"), 7, 7, "é", None,
    {"lr": 0.1, "tags": {"a", "b"}, "shape": (2, True)}, pathlib.PurePosixPath("data/a.txt"),
]"""
SEED = {"random": 1, "numpy": 2, "torch": 3}


@pytest.fixture
def sample(session, folder):
    shutil.copytree(SAMPLES / "format-1", folder)
    session.run(NOTEBOOK)
    captured = {name: session.names[name] for name in ("SCALE", "Size", "Trial", "measure", "np", "torch")}
    made_by = recipe(compile_body(BODY, "item"), None, captured)
    return Checkpoint(folder, made_by, None, seed_given=False, resume=False)


def test_format_1_opens(sample, session):
    items = session.value(ITEMS)
    trial, tensors, array, *rest = sample.load(sample.keys(items), device=None).values()
    assert sample.seed == SEED
    assert trial == session.value("Trial(6)")
    assert (tensors["half"].dtype, tensors["half"].tolist()) == (torch.bfloat16, [0, 1, 2])
    assert (type(tensors["weight"]), tensors["weight"].tolist()) == (torch.nn.Parameter, [0, 0.5, 1])
    assert array.tolist() == [0, 2, 4]
    assert rest == [[item, 0.5] for item in items[3:]]


def test_format_1_opens_without_the_notebooks_class_on_the_python_that_wrote_it(sample, session):
    keys = sample.keys(session.value("[Trial(3)]"))
    session.restart()
    if sys.version_info[:2] == (3, 11):
        assert sample.load(keys, device=None)[0].doubled() == 12
    else:
        with pytest.warns(Warning, match="Trial is not defined, and was saved by cpython-311"):
            assert sample.load(keys, device=None) == {}


def test_format_1_opens_with_plain_pickle(session):
    session.run(NOTEBOOK)
    values = [pickle.loads(path.read_bytes()) for path in SAMPLES.glob("format-1/results-*/*.pkl")]
    assert sorted(type(value).__name__ for value in values) == ["Trial", "dict", *["list"] * 6, "ndarray"]


def test_pickled_results_open():
    # `nbgpu.map(lambda n: {"tenth": 10 // n}, [5, 0, 2])` on one worker, which stopped at the failure.
    content = (SAMPLES / "results-1.pkl").read_bytes()
    results = pickle.loads(content)
    assert type(results) is nbgpu.Results and b"nbgpu._" not in content
    assert results.completed == {0: {"tenth": 2}}
    assert {index: type(error) for index, error in results.errors.items()} == {1: ZeroDivisionError}
    assert [type(slot) for slot in results[1:]] == [nbgpu.Missing] * 2
    assert "ZeroDivisionError" in results[1].reason and results[2].reason == "not run"
    frame = results.to_frame()
    assert (list(frame["item"]), list(frame["status"])) == ([5, 0, 2], ["done", "failed", "not run"])


def test_pickled_results_can_be_completed(notebook):
    shutil.copy(SAMPLES / "results-1.pkl", notebook.folder)
    notebook.run("import pathlib, pickle\nr = pickle.loads(pathlib.Path('results-1.pkl').read_bytes())")
    assert notebook.value("list(r.retry(lambda n: -n)), r.errors") == ([{"tenth": 2}, 0, -2], {})


@pytest.mark.gpu
def test_format_1_opens_on_a_gpu(sample):
    [tensors] = sample.load(sample.keys([torch.arange(3.0)]), device=0).values()
    assert [tensor.device for tensor in tensors.values()] == [torch.device("cuda:0")] * 2
