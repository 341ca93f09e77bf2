import functools
import os

import pytest

from tests.kernel import Notebook

# Undoes whatever a test did to the shared kernel, but leaves its pool warm.
RESET = """
get_ipython().run_line_magic("reset", "-f")
import os, sys, warnings
import nbgpu
os.chdir({folder!r})
warnings.simplefilter("always", nbgpu.Warning)
get_ipython().run_line_magic("gpu_pool", {pool!r})
"""


@functools.cache
def has_gpu():
    from nbgpu._workers.gpus import visible_gpus

    return bool(visible_gpus())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def pool_options():
    """The shared pool's `%gpu_pool` line. The cluster tests set it to run the same tests on Ray."""
    return os.environ.get("NBGPU_TEST_POOL", "-n 2")


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("notebook"))
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(shared_kernel, pool_options, tmp_path):
    """A kernel in `tmp_path`, with a warm pool of 2 and no names but `os`, `sys`, `warnings` and `nbgpu`."""
    shared_kernel.folder = tmp_path
    shared_kernel.cells.clear()
    shared_kernel.run(RESET.format(folder=str(tmp_path), pool=pool_options))
    yield shared_kernel
    if not all(cell.finished for cell in shared_kernel.cells.values()):
        shared_kernel.interrupt()


@pytest.fixture
def new_notebook(tmp_path):
    """Starts kernels of the test's own: `new_notebook(VARIABLE="value")`; None unsets a variable."""
    kernels = []

    def start(**env):
        kernels.append(Notebook(tmp_path, env))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()
