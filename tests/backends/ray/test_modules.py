"""The notebook's own modules on nodes that cannot see its files."""

import os


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_cell_imports_a_module_that_is_newer_than_its_worker(notebook, tmp_path):
    notebook.run("%%gpu_all\nimport colorsys")
    write(tmp_path, {"late.py": "VALUE = 3"})
    notebook.run("%%gpu_map i in [1, 2] -o r\nimport late\nlate.VALUE * i")
    assert notebook.value("list(r)") == [3, 6]


def test_a_module_travels_and_follows_a_reload(notebook, tmp_path):
    write(tmp_path, {"counting.py": "def count():\n    return 1\n"})
    notebook.run("import importlib, counting")
    cell = "%%gpu_all -o r\ncounting.count(), os.path.dirname(counting.__file__) == here"
    notebook.run("here = os.getcwd()")
    notebook.run(cell)
    assert notebook.value("list(r)") == [(1, False)] * 3

    write(tmp_path, {"counting.py": "def count():\n    return 2\n"})
    os.utime(tmp_path / "counting.py", (0, 0))  # or the notebook might trust its cached bytecode
    notebook.run("importlib.reload(counting)")
    notebook.run(cell)
    assert notebook.value("list(r)") == [(2, False)] * 3


def test_what_the_code_imports_travels_and_nothing_else(notebook, tmp_path):
    files = {
        "outer/__init__.py": "",
        "outer/first.py": "def value():\n    from .plain.deep import second\n    return second.VALUE",
        "outer/plain/deep/second.py": "from lone import VALUE",
        "lone.py": "VALUE = 5",
    }
    write(tmp_path, {**files, "outer/unused.py": "", "passwords.py": ""})
    notebook.run("def value():\n    from outer import first\n    return first.value()")
    notebook.run(
        "%%gpu_all -o r\nimport glob\nvalue(), glob.glob('**/*.py', root_dir=sys.path[0], recursive=True)"
    )
    for value, sent in notebook.value("list(r)"):
        assert (value, set(sent) - {"counting.py", "failing.py", "late.py"}) == (5, set(files))
    assert notebook.value("'outer' in sys.modules") is False


def test_a_traceback_names_the_notebooks_file(notebook, tmp_path):
    write(tmp_path, {"failing.py": "def fail():\n    return 1 / 0\n"})
    notebook.run("import failing")
    cell = notebook.fail("%%gpu_map i in [0]\nfailing.fail()")
    assert str(tmp_path / "failing.py") in cell.traceback and "return 1 / 0" in cell.traceback


def test_workers_enter_the_notebooks_folder_only_where_their_node_has_it(notebook, tmp_path):
    write(tmp_path, {"only_here": ""})
    cell = "%%gpu_map i in [0] -o r\nos.getcwd()"
    notebook.run(cell)
    assert notebook.value("r[0]") == str(tmp_path)
    notebook.run("from unittest.mock import patch")
    notebook.run(
        "with patch('os.getcwd', lambda: '/not/there'):\n    r = nbgpu.map(lambda _: os.listdir(), [0])"
    )
    assert "only_here" not in notebook.value("r[0]")
