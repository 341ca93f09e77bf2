import collections
import dataclasses

import numpy as np
import pandas as pd
import pytest
import torch

from nbgpu._display.brief import brief, brief_error


@dataclasses.dataclass
class Run:
    lr: float
    weights: object


class Unprintable:
    def __repr__(self):
        raise RuntimeError("no repr")


class Holder:
    def __init__(self):
        self.rows = list(range(5000))

    def __repr__(self):
        pytest.fail("the repr of an object with a large part was asked for")


HUGE = torch.zeros(1).expand(100_000, 100_000)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"lr": 0.1, "sizes": (1,), "tags": set()}, "{'lr': 0.1, 'sizes': (1,), 'tags': set()}"),
        ("two\nlines", r"'two\nlines'"),
        (torch.tensor(0.1), "tensor(0.1)"),
        (HUGE, "tensor(shape=(100000, 100000), float32)"),
        (torch.empty(2, device="meta"), "tensor(shape=(2,), float32, meta)"),
        (torch.eye(2).to_sparse(), "tensor(shape=(2, 2), float32)"),
        (np.arange(3), "array([0, 1, 2])"),
        (np.zeros((30, 2)), "array(shape=(30, 2), float64)"),
        (np.float32(0.5), "0.5"),
        (torch.nn.Linear(100, 10), "Linear(1,010 parameters)"),
        (pd.DataFrame({"a": [1, 2]}), "DataFrame(shape=(2, 1))"),
        (Run(0.1, HUGE), "Run(lr=0.1, weights=tensor(shape=(100000, 100000), float32))"),
        (collections.namedtuple("Point", "x y")(1, 2), "Point(x=1, y=2)"),
        (range(10**30), f"range(0, {10**30})"),
        (1 << 100_000, "<int of 100,001 bits>"),
        (Holder(), "<Holder>"),
        (Unprintable(), "<Unprintable>"),
        ({"loss": 0.5, "model": Unprintable()}, "{'loss': 0.5, 'model': <Unprintable>}"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_in_a_few_words(value, expected):
    assert brief(value) == expected


def test_a_long_container_is_read_only_as_far_as_it_is_shown():
    seen = []

    class Counted:
        def __repr__(self):
            seen.append(self)
            return "c"

    assert brief([Counted()] * 100_000, 12) == "[c, c, c, c…"
    assert len(seen) == 4


def test_a_circular_container_ends():
    circle = []
    circle.append(circle)
    assert brief(circle, 5) == "[[[[…"


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("first\nsecond"), "ValueError: first"),
        (KeyError(), "KeyError"),
        (ValueError(Unprintable()), "ValueError"),
        (ValueError(HUGE), "ValueError: tensor(shape=(100000, 100000), float32)"),
        (ValueError("a\x1b[2Jb"), "ValueError: a [2Jb"),
    ],
    ids=range(5),
)
def test_an_error_in_one_line(error, expected):
    assert brief_error(error) == expected
