import compileall
import functools
import gc
import os

import pytest

from tests.kernel import ROOT, Notebook, kernel_for_many_tests

# These start first in a parallel run. The longest must not run alone at its end. The others replace the
# shared pool's workers, which is cheap only until later tests have had those import their libraries.
FIRST_FILES = [
    *("test_benchmarks.py", "test_docs.py", "test_example_notebooks.py", "test_random_sessions.py"),
    *("test_interrupts.py", "test_lasting_names.py", "test_timeouts.py", "test_setup_cells.py"),
    *("test_worker_deaths.py", "test_check.py", "test_steering.py", "test_user_modules.py"),
]

# Undoes whatever a test did to the shared kernel, but leaves its pool warm. `%reset` collects garbage,
# which is slow with torch loaded, so newly imported libraries are frozen out of later collections.
RESET = """
get_ipython().run_line_magic("reset", "-f")
import gc, os, sys, warnings
if len(sys.modules) > getattr(sys, "modules_at_last_freeze", 0) + 100:
    sys.modules_at_last_freeze = len(sys.modules)
    gc.freeze()
del gc
import nbgpu
os.chdir({folder!r})
warnings.simplefilter("always", nbgpu.Warning)
get_ipython().run_line_magic("gpu_pool", {pool!r})
"""


@functools.cache
def has_gpu():
    from nbgpu._devices.cuda.inventory import visible_gpus

    return bool(visible_gpus())


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Use one process more than there are cores, as tests often wait.

    With a GPU, run the tests one by one: some measure its memory, and any pool takes some of it.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 0 if has_gpu() else min(cores + 1, 8)


def pytest_configure(config):
    # Idle OpenMP threads would spin on the cores that other tests need.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE, each of some hundred processes would compile the package anew.
        compileall.compile_dir(ROOT / "nbgpu", quiet=2)


def pytest_collection_modifyitems(config, items):
    """In a parallel run, start with `FIRST_FILES`, and leave the quick unit tests to the end."""

    def rank(item):
        if item.path.name in FIRST_FILES:
            return FIRST_FILES.index(item.path.name)
        return len(FIRST_FILES) + (item.path.parent.name != "stories")

    if hasattr(config, "workerinput"):
        items.sort(key=rank)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from looking through the libraries and the tests again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def pool_options():
    """The shared pool's `%gpu_pool` line. The cluster tests set it to run the same tests on Ray."""
    return os.environ.get("NBGPU_TEST_POOL", "-n 2")


@pytest.fixture(scope="session")
def shared_kernel(tmp_path_factory):
    kernel = kernel_for_many_tests(tmp_path_factory.mktemp("notebook"))
    yield kernel
    kernel.close()


@pytest.fixture(scope="session")
def library_kernel(tmp_path_factory):
    """The shared kernel of the tests that are marked `libraries`.

    Large libraries slow down a kernel for good: its garbage collections, its tracebacks and nbgpu's search
    for patches look through them, and each worker that replaces another imports them again.
    """
    kernel = kernel_for_many_tests(tmp_path_factory.mktemp("libraries"))
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(request, pool_options, tmp_path):
    """A kernel in `tmp_path`, with a warm pool of 2 and no names but `os`, `sys`, `warnings` and `nbgpu`."""
    has_room = "--ray" not in pool_options and not has_gpu()  # for a second pool
    is_apart = has_room and request.node.get_closest_marker("libraries")
    kernel = request.getfixturevalue("library_kernel" if is_apart else "shared_kernel")
    kernel.folder = tmp_path
    kernel.cells.clear()
    kernel.run(RESET.format(folder=str(tmp_path), pool=pool_options))
    yield kernel
    if not all(cell.finished for cell in kernel.cells.values()):
        kernel.interrupt()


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
