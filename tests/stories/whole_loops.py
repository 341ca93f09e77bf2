"""Holds a cell under a bare %%gpu_map against the same cell run plainly."""

import pytest

PRELUDE = """
import collections, contextlib, copy, json, os, random, shutil, time, numpy as np, torch
from torch import nn
def f(x): return x * x + 1
def listed(v): return np.array(v.tolist() if hasattr(v, "tolist") else v, float).tolist()
def make(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
def shown(v, depth=0):
    if isinstance(v, nn.Module):
        return shown([v.state_dict(), [p.grad for p in v.parameters()], [m.training for m in v.modules()]])
    if hasattr(v, "to_dict") and hasattr(v, "shape"): return shown(v.fillna(-1).to_dict())
    if isinstance(v, torch.Tensor | np.ndarray | np.generic): return shown(v.tolist())
    if v is None or type(v) in (int, float, str, bool): return v
    if isinstance(v, dict) and depth < 5: return [(str(k), shown(x, depth + 1)) for k, x in v.items()]
    if isinstance(v, list | tuple) and depth < 5: return [shown(x, depth + 1) for x in v[:200]]
    if type(v).__module__ == "__main__" and not isinstance(v, type): return shown(vars(v), depth + 1)
    return type(v).__name__
def everything():
    names = sorted(n for n in set(globals()) - _before if n[0] != "_" and n != "earlier")
    return [(name, shown(globals()[name])) for name in names]
def here(): os.mkdir(f"places/{os.getpid()}-{time.time_ns()}.lock")  # which is never undone
def passes_at_home(): return sum(name.startswith(f"{os.getpid()}-") for name in os.listdir("places"))
shutil.rmtree("places", ignore_errors=True); os.mkdir("places")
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


def ends_as_plainly(notebook, before, loop, also="None", options=""):
    """Run both, compare all variables and the value of `also`, and give the mapped cell."""
    start(notebook, before)
    notebook.run(loop, history=False)
    expected = notebook.value(f"everything(), {also}")
    start(notebook, before)
    cell = notebook.run(f"%%gpu_map {options}\n{loop}")
    assert notebook.value(f"everything(), {also}") == nearly(expected)
    assert "Warning" not in cell.text
    return cell


def falls_back(notebook, before, loop, also="None"):
    """The one line with which a loop runs in the notebook. It must end as the plain one does."""
    text = ends_as_plainly(notebook, before, loop, also).stdout
    (line,) = [each for each in text.splitlines() if each.startswith("nbgpu: ")]
    assert "the loop runs in the notebook" in line and "--copy" not in line and "gpu_setup" not in line
    return line


def refusal(notebook, before, loop, options=""):
    """The message with which the loop is refused under --strict."""
    start(notebook, before)
    cell = notebook.fail(f"%%gpu_map --strict {options}\n{loop}")
    assert cell.error == "Error" and "cannot run side by side" in cell.message, cell.traceback
    return cell.message
