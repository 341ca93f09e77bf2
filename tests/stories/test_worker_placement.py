"""Real workers on four made-up GPUs."""

import sys

import pytest

from tests.fake_nvml import gpu_uuid, mig_uuid
from tests.kernel import IMPORT_FAKE_NVML, Notebook
from tests.stories.marks import Marks

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no empty variables")

MASKS = "%%gpu_all -o seen\nnbgpu.worker().gpu, os.environ['CUDA_VISIBLE_DEVICES']"


@pytest.fixture(scope="module")
def four_gpus(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("placement"), {"CUDA_VISIBLE_DEVICES": None})
    Marks(kernel)
    kernel.run(IMPORT_FAKE_NVML)
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(four_gpus):
    # Where torch is not needed, spawning is quicker than a template that imports it.
    four_gpus.run("%gpu_pool stop\nos.environ.pop('CUDA_VISIBLE_DEVICES', None)\nfake_nvml.install()")
    four_gpus.run("os.environ['NBGPU_START'] = 'spawn'")
    return four_gpus


def masks(notebook):
    notebook.run(MASKS)
    return notebook.value("list(seen)")


def numbered(*cards):
    return list(enumerate(map(gpu_uuid, cards)))


@pytest.mark.parametrize("start", ["", "spawn"])
def test_without_a_mask_each_gpu_has_a_worker_that_sees_only_it(notebook, start):
    notebook.run(f"os.environ['NBGPU_START'] = {start!r}")
    assert masks(notebook) == numbered(0, 1, 2, 3)
    assert notebook.value("'CUDA_VISIBLE_DEVICES' in os.environ") is False


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("2,0", numbered(2, 0)),
        (f"{gpu_uuid(3)},{gpu_uuid(1)[:10]}", numbered(3, 1)),
        ("3,-1,0", numbered(3)),
        (mig_uuid(1, 1), [(0, mig_uuid(1, 1))]),
    ],
)
def test_workers_get_only_gpus_that_the_notebook_was_given(notebook, mask, expected):
    notebook.run(f"fake_nvml.install(mig={ {1: 2} if 'MIG' in mask else None })")
    notebook.run(f"os.environ['CUDA_VISIBLE_DEVICES'] = {mask!r}")
    assert masks(notebook) == expected


@pytest.mark.parametrize("mask", ["", "-1", "NoDevFiles"])
def test_a_mask_that_hides_all_gives_cpu_workers_that_see_none(notebook, mask):
    notebook.run(f"os.environ['CUDA_VISIBLE_DEVICES'] = {mask!r}")
    assert "no GPU found, so 1 worker runs on the CPU" in notebook.run("%gpu_pool -n 1").text
    assert masks(notebook) == [(None, "")]


def test_chosen_gpus_count_within_the_mask_and_replacements_keep_theirs(notebook):
    notebook.run("os.environ['CUDA_VISIBLE_DEVICES'] = '3,1,2'\n%gpu_pool --gpus 2,0 -n 3")
    expected = [(2, gpu_uuid(2)), (0, gpu_uuid(3)), (2, gpu_uuid(2))]
    assert masks(notebook) == expected
    notebook.fail("%%gpu_all --on 1\nos._exit(1)")
    assert masks(notebook) == expected
    assert "There is no GPU 3" in notebook.attempt("%gpu_pool --gpus 3").stderr


def test_a_new_mask_moves_the_workers(notebook):
    notebook.run("os.environ['CUDA_VISIBLE_DEVICES'] = '1'")
    assert masks(notebook) == numbered(1)
    notebook.run("os.environ['CUDA_VISIBLE_DEVICES'] = '3,2'")
    assert "CUDA_VISIBLE_DEVICES has changed, so the workers restart" in notebook.run(MASKS).text
    assert notebook.value("list(seen)") == numbered(3, 2)
