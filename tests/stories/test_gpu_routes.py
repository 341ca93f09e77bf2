"""A real GPU on a machine where CUDA IPC is broken, or where only torch can reach it."""

import os

import pytest

from tests.kernel import ROOT
from tests.stories import inside

pytestmark = pytest.mark.gpu

DATA = "import nbgpu, torch\nX = torch.arange(10_000_000, device='cuda', dtype=torch.float64)"
ROUND_TRIP = "%%gpu_map j in range(4) -o r\nX.add_(j)"
ARE_RIGHT = "[x.is_cuda and torch.equal(x, X + j) for j, x in enumerate(r)], X[-1].item()"

# Every Python process of the test runs this as it starts. torch's C++ finds the driver by itself.
HIDE_NVIDIAS_LIBRARIES = """
import ctypes
usual = ctypes.CDLL.__init__
def refuse(self, name, *args, **options):
    if name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        raise OSError(f"{name}: cannot open shared object file")
    usual(self, name, *args, **options)
ctypes.CDLL.__init__ = refuse
"""


def test_ipc_that_works_is_used_both_ways_in_silence(new_notebook):
    notebook = new_notebook()
    notebook.run(DATA + inside.COUNT_IPC)
    assert "IPC" not in notebook.run(ROUND_TRIP).text
    assert notebook.value(ARE_RIGHT) == ([True] * 4, 9_999_999)
    assert notebook.value("exports.called, imports.called") == (True, True)


def test_ipc_that_gives_zeros_is_told_of_once_and_never_used(new_notebook):
    notebook = new_notebook()
    notebook.run(DATA + inside.COUNT_IPC + inside.IPC_GIVES_ZEROS)
    assert "CUDA IPC does not work on GPU 0" in notebook.run(ROUND_TRIP).stderr
    assert "IPC" not in notebook.run(ROUND_TRIP).text
    assert notebook.value(ARE_RIGHT) == ([True] * 4, 9_999_999)
    assert notebook.value("exports.called, imports.called") == (False, False)


@pytest.fixture
def only_torch(new_notebook, tmp_path):
    (folder := tmp_path / "start-up").mkdir()
    (folder / "sitecustomize.py").write_text(HIDE_NVIDIAS_LIBRARIES)
    path = filter(None, [str(folder), str(ROOT), os.environ.get("PYTHONPATH")])
    return new_notebook(PYTHONPATH=os.pathsep.join(path), CUDA_VISIBLE_DEVICES=None)


def test_without_nvml_and_the_driver_torch_finds_the_gpu_and_copies_through_the_host(only_torch):
    notebook = only_torch
    notebook.run(f"{DATA}\nimport os\nlibrary = lambda: {inside.CUDA_DRIVER}")
    notebook.run("%%gpu_all -o seen\nlibrary(), os.environ['CUDA_VISIBLE_DEVICES'], str(nbgpu.device())")
    assert notebook.value("library(), list(seen)") == (None, [(None, "0", "cuda:0")])
    assert notebook.value("nbgpu.default_pool().status()[0].gpu_name == torch.cuda.get_device_name()")

    notebook.run(ROUND_TRIP)
    assert notebook.value(ARE_RIGHT) == ([True] * 4, 9_999_999)
    notebook.run("X.data[5] = -1\nsmall = torch.ones(3, device='cuda')")
    notebook.run("%%gpu_map j in range(3) -o r --share X --to cpu\nsmall.data.mul_(2) + X[5]")
    assert notebook.value("[(x.is_cuda, x.tolist()) for x in r]") == [(False, [1, 1, 1])] * 3

    notebook.run("net = torch.nn.Linear(4, 4).cuda().eval()\nrows = torch.randn(5, 4, device='cuda')")
    notebook.run("%%gpu_map\ntotal = 0\nfor row in rows:\n    total += net(row).detach().sum()")
    assert notebook.value("total.is_cuda, torch.allclose(total, net(rows).sum(), atol=1e-4)") == (True, True)

    notebook.run("%%gpu_map i in [9, 0] -o r --keep-going\nsmall[torch.tensor([i], device='cuda')]; None")
    assert notebook.value("list(r.errors), list(r.completed)") == ([0], [1])
