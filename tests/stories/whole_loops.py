"""Holds a cell under a bare %%gpu_map against the same cell run plainly."""

import pytest

PRELUDE = """
import collections, contextlib, copy, json, random, numpy as np, torch
from torch import nn
def f(x): return x * x + 1
def listed(v): return np.array(v.tolist() if hasattr(v, "tolist") else v, float).tolist()
def make(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
X = torch.linspace(-1, 1, 24).reshape(8, 3).sin()
"""
_FORGET = "for _name in set(globals()) - _before - {'_before'}: del globals()[_name]"


def nearly(value):
    """A worker has fewer threads than the notebook, and so may add up floats in another order."""
    if isinstance(value, list | tuple):
        return type(value)(map(nearly, value))
    if isinstance(value, dict):
        return {key: nearly(part) for key, part in value.items()}
    return pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value


def start(notebook, before=""):
    """Give the notebook the usual names and those of `before`, and no others."""
    notebook.run(f"_before = globals().get('_before') or set(globals())\n{_FORGET}\n{PRELUDE}\n{before}")


def like_the_plain_loop(notebook, before, loop, check, options=""):
    """Run both, compare the values of `check`, and give the mapped cell."""
    start(notebook, before)
    notebook.run(loop, history=False)  # or nbgpu may suspect it of a patch, and search the libraries
    expected = notebook.value(check)
    start(notebook, f"{before}\nearlier = nbgpu.last()")
    cell = notebook.run(f"%%gpu_map {options}\n{loop}")
    assert notebook.value(check) == nearly(expected)
    assert notebook.value("nbgpu.last() is not earlier"), f"it was not mapped: {cell.text}"
    assert "Warning" not in cell.text
    return cell


def refusal(notebook, before, loop, options=""):
    """The message with which the loop is refused under --strict."""
    start(notebook, before)
    cell = notebook.fail(f"%%gpu_map --strict {options}\n{loop}")
    assert cell.error == "Error" and "cannot run side by side" in cell.message, cell.traceback
    return cell.message
