import sys
import types

import pytest


@pytest.fixture(autouse=True)
def main_of_a_notebook(monkeypatch):
    """pytest's own `__main__` is installed, so the tables' classes would pass for a library's."""
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
