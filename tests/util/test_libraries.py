import sys
import types

import pytest

import nbgpu
from nbgpu._util import libraries
from nbgpu._util.libraries import ClassSet, ClassTable

Base = type("Base", (), {"__module__": "made_up.inner"})
Derived = type("Derived", (Base,), {"__module__": "made_up"})
Users = type("Users", (Derived,), {"__module__": "__main__"})
Namesake = type("Base", (), {"__module__": "another"})


def test_the_nearest_base_with_a_row_decides():
    table = ClassTable()
    table.add("made_up", "Base", "far")
    assert table.get(Users) == "far"
    table.add("made_up", "Derived Other", "near")
    assert (table.get(Users), table.all(Users), table.own(Users)) == ("near", ("near", "far"), None)
    assert table.get(Namesake) is None


def test_a_class_that_cannot_be_hashed_is_looked_up_too():
    unhashable = type("Meta", (type,), {"__hash__": None})("Odd", (Base,), {})
    classes = ClassSet()
    classes.include("made_up", "Base")
    assert unhashable in classes and Namesake not in classes


def test_a_file_is_loaded_when_a_table_first_meets_its_package(tmp_path, monkeypatch):
    table = ClassTable()
    monkeypatch.setitem(sys.modules, "holder", types.SimpleNamespace(table=table))
    (tmp_path / "knows_made_up.py").write_text("import holder\nholder.table.add('made_up', 'Base', 1)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(libraries, "_files", {})
    monkeypatch.setattr(libraries, "_unloaded", set())
    libraries.offer({"made_up": "knows_made_up"})
    assert table.get(Namesake) is None and "knows_made_up" not in sys.modules
    assert table.get(Users) == 1
    del sys.modules["knows_made_up"]


def test_a_private_name_is_read_by_the_first_spelling_that_exists(monkeypatch):
    module = types.ModuleType("made_up")
    module.__version__, module._new = "9.1", types.SimpleNamespace(_part=None)
    monkeypatch.setitem(sys.modules, "made_up", module)
    assert libraries.private(module, "_old", "_new._part") is None
    for owner in (module, Base, Base()):
        with pytest.raises(nbgpu.Error, match="made_up 9.1: it has no `_old`. Upgrade nbgpu, or install"):
            libraries.private(owner, "_old")
