"""The search for what a notebook has put into libraries, in the test's own process."""

import functools
import json
from types import SimpleNamespace

import pytest

import nbgpu
from nbgpu._environment.modules.history import CellHistory
from nbgpu._environment.patches.library_search import authors, classes
from nbgpu._environment.patches.patches import Patches


def having_called(registrar):
    history = CellHistory()
    history.registrars["torch"], history.suspicions = {registrar}, 1
    return history


@pytest.mark.parametrize(
    ("value", "depth", "modules"),
    [
        (json.dumps, 2, ["json"]),
        (json.JSONDecoder, 2, ["json.decoder"]),
        (staticmethod(functools.partial(json.dumps)), 0, ["json"]),
        ("my_envs.maze:Maze", 0, ["my_envs.maze"]),
        (json, 2, []),
        (SimpleNamespace(make="my_envs:Maze", more=[json.dumps]), 0, ["types"]),
        (SimpleNamespace(make="my_envs:Maze", more=[json.dumps]), 1, ["types", "my_envs", "builtins"]),
        (SimpleNamespace(more=[functools.partial(json.dumps)]), 2, ["types", "builtins", "json"]),
    ],
)
def test_authors(value, depth, modules):
    assert list(authors(value, depth)) == modules


def test_a_class_with_two_bases_is_found_once():
    class Both(json.JSONDecoder, SimpleNamespace):
        pass

    assert sum(cls is Both for cls in classes()) == 1


def test_a_renamed_table_of_custom_operators_is_an_error(monkeypatch):
    torch = pytest.importorskip("torch")
    patches, history = Patches(), having_called("custom_op")
    patches.update(history)
    assert list(patches.self_registering(history)) == []
    monkeypatch.delattr(torch._library.custom_ops, "OPDEFS")
    with pytest.raises(nbgpu.Error, match=r"cannot work with torch .*OPDEFS"):
        list(patches.self_registering(history))


def test_renamed_safe_globals_are_an_error_in_every_call(monkeypatch):
    torch = pytest.importorskip("torch")
    for name in ("_marked_safe_globals_set", "_marked_safe_globals_list"):
        monkeypatch.delattr(torch._weights_only_unpickler, name, raising=False)
    patches, history = Patches(), having_called("add_safe_globals")
    for _ in range(2):
        with pytest.raises(nbgpu.Error, match=r"cannot work with torch .*_marked_safe_globals"):
            patches.update(history)
