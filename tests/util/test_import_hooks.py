import importlib
import importlib.machinery
import importlib.util
import sys
import uuid

import pytest

from nbgpu._util import errors
from nbgpu._util.import_hooks import when_imported


@pytest.fixture
def name(tmp_path, monkeypatch):
    """The name of a module that may be written into `tmp_path`."""
    monkeypatch.syspath_prepend(tmp_path)
    name = f"module_{uuid.uuid4().hex}"
    yield name
    sys.modules.pop(name, None)


def test_an_imported_module_is_announced_at_once():
    seen = []
    when_imported("sys", seen.append)
    assert seen == [sys]


def test_a_module_is_announced_once_and_whole_with_its_own_loader(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("early = __loader__, __spec__.loader\nanswer = 42")
    seen = []
    when_imported(name, lambda module: seen.append(module.answer))
    assert "answer" in importlib.util.find_spec(name).loader.get_source(name)
    assert seen == []

    module = importlib.import_module(name)
    loaders = [*module.early, module.__loader__, module.__spec__.loader]
    importlib.reload(module)

    assert seen == [42]
    assert {type(loader) for loader in loaders} == {importlib.machinery.SourceFileLoader}


def test_a_failed_import_is_announced_when_it_later_works(name, tmp_path):
    seen = []
    when_imported(name, seen.append)
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(name)
    (tmp_path / f"{name}.py").write_text("1 / 0")
    importlib.invalidate_caches()
    with pytest.raises(ZeroDivisionError):
        importlib.import_module(name)
    assert seen == []

    (tmp_path / f"{name}.py").write_text("mended = True")
    module = importlib.import_module(name)
    assert seen == [module]


def test_a_namespace_package_is_announced(name, tmp_path):
    (tmp_path / name).mkdir()
    seen = []
    when_imported(name, seen.append)
    module = importlib.import_module(name)
    assert seen == [module]
    assert list(module.__path__) == [str(tmp_path / name)]
    assert "NamespaceLoader" in type(module.__spec__.loader).__name__


def test_a_failing_callback_does_not_fail_the_import(name, tmp_path):
    (tmp_path / f"{name}.py").write_text("answer = 42")
    when_imported(name, lambda module: 1 / 0)
    with pytest.warns(errors.Warning, match="ZeroDivisionError"):
        assert importlib.import_module(name).answer == 42
