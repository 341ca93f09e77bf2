"""On a machine that is short of something, a call works or says what is short."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.kernel import ROOT
from tests.stories.marks import Marks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits and mounts")

LIMIT = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))"


def run_with_mounts(mounts, script, **env):
    """Run a script that alone sees these small file systems."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    prepare = "".join(f"mount -t tmpfs -o size={size} none {place} && " for place, size in mounts.items())
    command = [*unshare, "sh", "-c", f'{prepare}exec "$@"', "sh", sys.executable, "-c", script]
    done = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **env}, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_tensors_larger_than_dev_shm_travel_both_ways():
    script = """
import os, nbgpu, torch
data = torch.ones(100 << 20, dtype=torch.uint8)
results = nbgpu.Pool(2, gpus=[]).map(lambda i: data + i, range(2), quiet=True)
files = [name for name in os.listdir("/dev/shm") if not name.startswith("__KMP_")]  # OpenMP's own
print([(len(each) >> 20, int(each.min()), int(each.max())) for each in results], files)
"""
    assert run_with_mounts({"/dev/shm": "64m"}, script) == "[(100, 1, 1), (100, 2, 2)] []"


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_temp_folder_that_is_full_before_or_after_the_start_costs_no_item(tmp_path_factory, when):
    script = f"""
import contextlib, os, nbgpu
def fill():
    with contextlib.suppress(OSError), open(os.environ["TMPDIR"] + "/filler", "wb", 0) as file:
        while True:
            file.write(bytes(4096))
{"fill()" if when == "before" else ""}
pool = nbgpu.Pool(1, gpus=[])
pool.map(abs, [1], quiet=True)
filling = __import__("threading").Thread(target=fill)
filling.start(), filling.join()
print(list(pool.map(lambda i: i if i else os._exit(1), range(3), keep_going=True, quiet=True).completed))
"""
    assert run_with_mounts({"/mnt": "1m"}, script, TMPDIR="/mnt", NBGPU_START="spawn") == "[1, 2]"


@pytest.fixture
def few_descriptors(new_notebook):
    notebook = new_notebook(NBGPU_START="spawn")
    Marks(notebook)
    notebook.run(f"{LIMIT}\nimport numpy\n%gpu_pool -n 2 --gpus none")
    return notebook


def test_more_large_arrays_than_descriptors_travel_both_ways(few_descriptors):
    notebook = few_descriptors
    notebook.run("arrays = [numpy.full(1 << 20, i % 100, 'u1') for i in range(300)]")
    notebook.run("%%gpu_map array in arrays -o r\narray + 1")
    assert notebook.value("[int(each[-1]) for each in r]") == [i % 100 + 1 for i in range(300)]
    notebook.run("futures = [nbgpu.default_pool().submit(numpy.max, each) for each in arrays]")
    assert notebook.value("[int(each.result()) for each in futures]") == [i % 100 for i in range(300)]


def test_a_notebook_without_descriptors_says_so_and_recovers(few_descriptors):
    notebook = few_descriptors
    notebook.run("""
def starved(function):
    hoard = []
    try:
        while True:
            hoard.append(os.open(os.devnull, os.O_RDONLY))
    except OSError:
        return function()
    finally:
        for each in hoard:
            os.close(each)
large = lambda i: numpy.full(4 << 20, i, "u1")
kept = nbgpu.map(large, range(2))""")
    # The warm pool's map may get by, on a descriptor that the last call has just given back.
    warm = notebook.attempt("assert starved(lambda: nbgpu.map(large, range(2)))[1][-1] == 1")
    cold = notebook.fail("starved(lambda: nbgpu.Pool(1, gpus=[]).map(abs, [1]))")
    for cell in [cold, warm] if warm.error else [cold]:
        assert "Too many open files" in cell.message and "ulimit" in cell.message
    assert notebook.value("[int(each[0]) for each in nbgpu.map(large, range(2))]") == [0, 1]


def test_notebooks_that_start_their_pools_at_once_keep_apart(light_notebook):
    notebooks = [light_notebook() for _ in range(3)]
    cells = []
    for number, notebook in enumerate(notebooks):
        notebook.start(f"import nbgpu\nnumber = {number}\n%gpu_pool -n 2 --gpus none")
        cells.append(notebook.start("%%gpu_map i in range(50) -o r\nnumber, i"))
    for notebook, cell in zip(notebooks, cells, strict=True):
        assert notebook.finish(cell).error is None
    notebooks[0].run("%gpu_pool stop")
    for number, notebook in enumerate(notebooks[1:], 1):
        assert notebook.value("list(r)") == [(number, i) for i in range(50)]
        assert notebook.value("list(nbgpu.map(lambda _: number, [0]))") == [number]
