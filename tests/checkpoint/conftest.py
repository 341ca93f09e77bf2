import itertools
import linecache
import sys
import textwrap
import types

import pytest

from nbgpu._checkpoint import Checkpoint, recipe

CELL_NUMBERS = itertools.count()


class Session:
    """Stands in for a notebook's `__main__`, where starting a kernel for each case would be slow."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch
        self.restart()

    def restart(self):
        module = types.ModuleType("__main__")
        self._monkeypatch.setitem(sys.modules, "__main__", module)
        self.names = vars(module)

    def run(self, source):
        source, filename = textwrap.dedent(source), f"<cell {next(CELL_NUMBERS)}>"
        linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
        exec(compile(source, filename, "exec", dont_inherit=True), self.names)

    def value(self, expression):
        self.run(f"_ = {expression}")
        return self.names.pop("_")


@pytest.fixture
def session(monkeypatch):
    return Session(monkeypatch)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs" / "first"


@pytest.fixture
def open_checkpoint(folder):
    def open_it(made_by=None, seed=None, *, seed_given=False, resume=False):
        made_by = made_by or recipe(None, None, {})
        return Checkpoint(folder, made_by, seed, seed_given=seed_given, resume=resume)

    return open_it


@pytest.fixture
def through_disk(open_checkpoint):
    def save_and_load(value, device=None):
        open_checkpoint().save("key", value)
        return open_checkpoint().load(["key"], device=device)[0]

    return save_and_load
