"""Workers take the user's modules from disk, and never differ from the notebook in silence."""

import os
import shutil
import time

import pytest
import xxhash

from tests.stories.loop import mapped


def on_every_worker(notebook, expression):
    cell = notebook.run(f"%%gpu_all -o each\n{expression}")
    assert "Warning" not in cell.stderr, cell.stderr
    return set(notebook.value("list(each)"))


def test_a_reload_reaches_warm_workers(notebook, write):
    write("reloaded", "class C:\n    def f(self): return 1")
    notebook.run("import reloaded\nold = reloaded.C()")
    assert on_every_worker(notebook, "reloaded.C().f()") == {1}
    write("reloaded", "class C:\n    def f(self): return 2")
    notebook.run("importlib.reload(reloaded)")
    assert mapped(notebook, "reloaded.C().f(), old.f()") == [(2, 1)] * 3
    notebook.run("%%gpu_map -o r j in [0]\nreloaded.C(), old")
    assert notebook.value("type(r[0][0]) is reloaded.C, type(r[0][1]) is type(old)") == (True, True)


@pytest.mark.local
def test_a_reload_works_beside_a_compiled_module_of_the_users(light_notebook, tmp_path):
    shutil.copy(xxhash._xxhash.__file__, tmp_path)
    (tmp_path / "hashing.py").write_text("import _xxhash\ndef f(): return 1")
    notebook = light_notebook()
    notebook.run("%gpu_pool -n 1\nimport hashing, importlib")
    assert mapped(notebook, "hashing.f()") == [1] * 3
    (tmp_path / "hashing.py").write_text("import _xxhash\ndef f(): return 22")
    notebook.run("importlib.reload(hashing)")
    assert mapped(notebook, "hashing.f()") == [22] * 3


@pytest.mark.local
def test_a_reload_of_an_unchanged_file_runs_it_again(notebook, write):
    write("reader", "import os\nwords = os.environ['STORY_WORDS'].split()")
    notebook.run("os.environ['STORY_WORDS'] = 'old'\nimport reader")
    assert on_every_worker(notebook, "reader.words[0]") == {"old"}
    notebook.run("os.environ['STORY_WORDS'] = 'new'\nimportlib.reload(reader)")
    assert on_every_worker(notebook, "reader.words[0]") == {"new"}


def test_autoreload_reaches_the_modules_that_import_the_changed_one(light_notebook, tmp_path):
    (tmp_path / "pack").mkdir()
    (tmp_path / "pack/__init__.py").write_text("from .outer import g")
    (tmp_path / "pack/outer.py").write_text("from .inner import f\ndef g(): return f()")
    inner = tmp_path / "pack/inner.py"
    inner.write_text("def f(): return 1")
    notebook = light_notebook()
    notebook.run("%load_ext autoreload\n%autoreload 2\n%gpu_pool -n 1\nfrom pack import g\nimport pack")
    assert mapped(notebook, "g(), pack.g()") == [(1, 1)] * 3
    inner.write_text("def f(): return 22")
    os.utime(inner, (time.time() + 5,) * 2)
    assert notebook.value("g()") == 22
    assert mapped(notebook, "g(), pack.g()") == [(22, 22)] * 3


@pytest.mark.parametrize("is_warm", [True, False])
def test_a_file_newer_than_the_import_gives_one_warning(notebook, write, is_warm):
    name = f"edited_{is_warm}"
    write(name, "def f(): return 1")
    notebook.run(f"import {name} as edited")
    if is_warm:
        assert on_every_worker(notebook, "edited.f()") == {1}
    write(name, "def f(): return 2")
    text = notebook.run("%%gpu_map -o r j in range(4)\nedited.f()").stderr
    assert text.count(f"{name}.py has changed since the notebook imported") == 1
    assert notebook.value("list(r)") == [2] * 4


def test_autoreload_reaches_lasting_objects(light_notebook, tmp_path):
    source = "class Net:\n    def f(self): return {0}\ndef g(): return {0}\n"
    (file := tmp_path / "edited.py").write_text(source.format(1))
    notebook = light_notebook()
    notebook.run("%load_ext autoreload\n%autoreload 2\n%gpu_pool -n 1\nimport edited")
    notebook.run("%%gpu_setup\nfrom edited import Net, g\nnet = Net()")
    for version in (22, 333):
        file.write_text(source.format(version))
        os.utime(file, (time.time() + version,) * 2)
        assert mapped(notebook, "edited.g(), g(), net.f()") == [(version,) * 3] * 3


def test_a_new_entry_of_the_path_reaches_warm_workers(notebook, write):
    write("more/faraway", "def f(): return 7")
    notebook.run("sys.path.append(os.path.abspath('more'))")
    try:
        assert mapped(notebook, "import faraway\nfaraway.f()") == [7] * 3
    finally:
        notebook.run("sys.path.pop()")


@pytest.mark.parametrize("isolate", [False, True])
def test_an_edit_does_not_reach_a_call_that_has_been_made(notebook, marks, write, isolate):
    write("queued", "def f(i): return 'old'")
    notebook.run("import queued\nbusy = nbgpu.map(until, ['go'] * 2, background=True)")
    notebook.run(f"job = nbgpu.map(queued.f, range(3), background=True, isolate={isolate})")
    write("queued", "def f(i): return 'edited'")
    notebook.run("importlib.reload(queued)\nlater = nbgpu.map(queued.f, range(3), background=True)")
    marks.set("go")
    assert notebook.value("list(job.result()), list(later.result())") == (["old"] * 3, ["edited"] * 3)


@pytest.mark.local
def test_a_restart_runs_the_setup_with_the_module_as_it_is_now(notebook, write, forget):
    write("builder", "def build(): return 'old'")
    notebook.run("import builder")
    notebook.run("%%gpu_setup\nmodel = builder.build()")
    write("builder", "def build(): return 'edited'")
    notebook.run("importlib.reload(builder)\n%gpu_pool restart")
    assert on_every_worker(notebook, "model") == {"edited"}


@pytest.mark.local
def test_a_package_that_was_upgraded_after_its_import_is_named(light_notebook, tmp_path):
    package = tmp_path / "site-packages" / "upgraded.py"
    package.parent.mkdir()
    package.write_text("__version__ = '9'")
    notebook = light_notebook()
    notebook.run("%gpu_pool -n 1\nimport sys\nsys.path.append('site-packages')\nimport upgraded")
    package.write_text("__version__ = '10.0'")
    assert (
        "upgraded is 9 here but 10.0 in a worker"
        in notebook.run("%%gpu_map i in [0]\nupgraded.__name__").stderr
    )
