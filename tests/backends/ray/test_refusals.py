"""What cannot work says why, and never waits without end."""

import shutil
import socket

import pytest

import nbgpu
from tests.kernel import ROOT


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ("4, ray='auto'", "needs 4 GPUs, but the Ray cluster has 3 free of 3"),
        ("17, gpus=[], ray='auto'", "needs 17 CPUs, but the Ray cluster has 16 free of 16"),
        ("gpus=[0], ray='auto'", "On a cluster, Ray chooses the GPUs"),
        ("0, ray='auto'", "processes (-n) must be a whole number"),
        ("ray='localhost'", "ray must be 'auto', HOST:PORT or ray://HOST:PORT, not 'localhost'"),
        ("ray='127.0.0.1:1'", "There is no Ray cluster at 127.0.0.1:1"),
    ],
)
def test_a_pool_that_cannot_be_had(bare_notebook, options, text):
    assert text in bare_notebook.fail(f"nbgpu.Pool({options})").message
    assert bare_notebook.value("ray.is_initialized()") is False


def test_a_wrong_option_costs_no_running_worker(bare_notebook):
    bare_notebook.run("%gpu_pool --ray auto -n 1")
    bare_notebook.run("%%gpu_all\nkept = 7")
    assert "needs 9 GPUs" in bare_notebook.attempt("%gpu_pool --ray auto -n 9").stderr
    bare_notebook.run("%%gpu_all -o r\nkept")
    assert bare_notebook.value("list(r)") == [7]


def test_something_else_listens_at_the_address(bare_notebook):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        error = bare_notebook.fail(f"nbgpu.Pool(ray={address!r})")
    assert f"No Ray cluster at {address} answered" in error.message


def test_ray_is_not_installed(new_notebook):
    notebook = new_notebook()
    notebook.run("import sys\nsys.modules['ray'] = None")
    assert "pip install 'nbgpu[ray]'" in notebook.attempt("%gpu_pool --ray auto").stderr


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("VERSION = '0.0.1'", "and nbgpu 0.0.1. Every node needs"),
        ("import platform; platform.python_version_tuple = lambda: ('3', '9', '0')", "has Python 3.9 and"),
        ("raise ModuleNotFoundError(\"No module named 'nbgpu'\")", "its node lacks nbgpu"),
    ],
)
def test_a_node_has_other_software(bare_notebook, add_node, tmp_path, line, text):
    other = shutil.copytree(ROOT / "nbgpu", tmp_path / "other" / "nbgpu")
    with open(other / "_util" / "__init__.py", "a") as file:
        file.write(line)
    add_node("odd", PYTHONPATH=str(other.parent))
    error = bare_notebook.fail("%gpu_pool --ray auto")
    assert error.error == "WorkerDied"
    assert text in error.message and f"nbgpu {nbgpu.__version__}, as the notebook has" in error.message
