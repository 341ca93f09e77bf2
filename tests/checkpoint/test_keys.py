import os
import subprocess
import sys
import threading

import pytest

import nbgpu._util.errors
from nbgpu._checkpoint.keys import keys_of
from tests.kernel import ROOT

SETUP = """
import cmath, collections, dataclasses, datetime, decimal, enum, functools, math, pathlib
import numpy as np, pandas as pd, torch

@dataclasses.dataclass
class Config:
    lr: float
    tags: set = dataclasses.field(default_factory=set)

    @functools.cached_property
    def name(self):
        return f"lr {self.lr}"

class Other(Config): pass
class Tags(frozenset): pass
class Colour(enum.Enum):
    RED = 1
    BLUE = 2

def adder(k):
    return lambda x: x + k

def maker(k):
    class Made:
        def get(self): return k
    return Made

def used(config):
    config.name
    return config

def poked(array):
    array[5000] = 1
    return array

def seeded(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(2, 2)

loop = [1]; loop.append(loop)
"""
DISTINCT = """[
    None, 0, 1, 1.0, True, -0.0, 0.0, 1j, 10 ** 5000, "1", b"1", "\\ud800", "", (), [], {}, set(),
    (1, 2), [1, 2], (2, 1), ((1,), 2), (1, (2,)), ("ab", "c"), ("a", "bc"), {1: 2}, {2: 1}, range(3), loop,
    {"a", "b", "c", "d"}, frozenset("abcd"), Tags("abcd"), pathlib.Path("1"), Colour.RED, Colour.BLUE,
    collections.OrderedDict(a=1, b=2), collections.OrderedDict(b=2, a=1), slice(1, 2), {1: 2}.keys(),
    datetime.date(2020, 1, 1), datetime.date(2020, 1, 2), decimal.Decimal(1),
    Config(1), Config(2), Other(1), Config(1, {"a", "b", "c"}), Config, Other, maker(1), maker(2),
    adder(1), adder(2), adder(torch.ones(1)), adder(torch.zeros(1)), functools.partial(adder, 1),
    math.sqrt, cmath.sqrt, np.sqrt, torch.sqrt, torch.optim.SGD, torch.optim.Adam, math,
    np.zeros(10_000), poked(np.zeros(10_000)), np.zeros((100, 100)), np.zeros(10_000, "i8"), np.zeros(0),
    np.float64(1), np.array(1.0), np.array(["a"]), np.array([{"a"}]), np.zeros(1, "i1,f8"),
    np.datetime64("2020"), np.ma.array([1], mask=[0]), np.ma.array([1], mask=[1]),
    torch.zeros(10_000), poked(torch.zeros(10_000)), torch.zeros(2, dtype=torch.bfloat16), torch.tensor(1),
    torch.zeros(2, dtype=torch.float16), torch.zeros(0), torch.eye(2), torch.eye(2).to_sparse(),
    torch.float32, torch.float64, torch.device("cpu"), seeded(1), seeded(2),
    pd.DataFrame({"a": [1]}), pd.DataFrame({"b": [1]}), pd.DataFrame({"a": [2]}), pd.Series(["x"]),
]"""
EQUAL = [
    ("{'a': 1, 'b': 2}", "{'b': 2, 'a': 1}"),
    ("[[1]] * 2", "[[1], [1]]"),
    ("Config(1)", "used(Config(1))"),
    ("np.arange(6)[::2]", "np.array([0, 2, 4])"),
    ("np.asfortranarray(np.arange(4).reshape(2, 2))", "np.arange(4).reshape(2, 2)"),
    ("torch.arange(6).reshape(2, 3)[:, 1]", "torch.tensor([1, 4])"),
    ("torch.arange(6)[2::9]", "torch.tensor([2])"),
    ("pd.DataFrame({'a': [1], 'b': [2]})", "pd.DataFrame({'a': [1]}).assign(b=[2])"),
]


def test_unequal_items_have_unrelated_keys(session):
    session.run(SETUP)
    keys, _ = keys_of(session.value(DISTINCT))
    assert [position for position, key in enumerate(keys) if not key.endswith("-0")] == []


@pytest.mark.parametrize("pair", EQUAL)
def test_equal_items_have_one_key_however_they_were_built(session, pair):
    session.run(SETUP)
    one, other = (keys_of([session.value(source)])[0] for source in pair)
    assert one == other


def test_keys_are_the_same_in_another_process(session, tmp_path):
    session.run(SETUP)
    script = tmp_path / "script.py"
    script.write_text(f"{SETUP}\nfrom nbgpu._checkpoint.keys import keys_of\nprint(*keys_of({DISTINCT})[0])")
    env = {**os.environ, "PYTHONHASHSEED": "7", "PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, script], env=env, text=True)
    assert output.split() == keys_of(session.value(DISTINCT))[0]


def test_repeated_items_are_told_apart_by_their_turn():
    a0, b0, a1 = keys_of("aba")[0]
    assert len({a0, b0, a1}) == 3
    assert keys_of("baa")[0] == [b0, a0, a1]


def test_an_item_without_content_is_refused():
    with pytest.raises(nbgpu._util.errors.Error, match=r"Item 1 \(a list\) cannot be recognised.*lock"):
        keys_of([0, [threading.Lock()]])


@pytest.mark.gpu
def test_a_tensor_has_one_key_on_any_device():
    import torch

    assert keys_of([torch.arange(3).cuda()]) == keys_of([torch.arange(3)])
