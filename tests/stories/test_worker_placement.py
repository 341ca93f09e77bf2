"""Real workers on four made-up GPUs."""

import sys

import pytest

from tests.fake_nvml import GIB, gpu_uuid, mig_uuid
from tests.kernel import IMPORT_FAKE_NVML, Notebook
from tests.stories import inside
from tests.stories.marks import Marks

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows has no empty variables")

MASKS = "%%gpu_all -o seen\nnbgpu.worker().gpu, os.environ['CUDA_VISIBLE_DEVICES']"


@pytest.fixture(scope="module")
def four_gpus(tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("placement"), {"CUDA_VISIBLE_DEVICES": None})
    Marks(kernel)
    kernel.run(IMPORT_FAKE_NVML + inside.POOLS_WITHOUT_TORCH)
    yield kernel
    kernel.close()


@pytest.fixture
def notebook(four_gpus):
    four_gpus.run("%gpu_pool stop\nos.environ.pop('CUDA_VISIBLE_DEVICES', None)\nfake_nvml.install()")
    four_gpus.run("os.environ.pop('NBGPU_START', None)")
    return four_gpus


def masks(notebook):
    notebook.run(MASKS)
    return notebook.value("list(seen)")


def numbered(*cards):
    return list(enumerate(map(str, cards)))


@pytest.mark.parametrize("start", ["", "spawn"])
def test_without_a_mask_each_gpu_has_a_worker_that_sees_only_it(notebook, start):
    notebook.run(f"os.environ['NBGPU_START'] = {start!r}")
    assert masks(notebook) == numbered(0, 1, 2, 3)
    assert notebook.value("'CUDA_VISIBLE_DEVICES' in os.environ") is False


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("2,0", numbered(2, 0)),
        (f"{gpu_uuid(3)},{gpu_uuid(1)[:10]}", [(0, gpu_uuid(3)), (1, gpu_uuid(1))]),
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


@pytest.mark.parametrize(("mask", "is_told"), [("4,5", True), ("0,0", True), ("all", True), ("-1", False)])
def test_a_mask_that_hides_all_by_mistake_is_named(notebook, mask, is_told):
    notebook.run(f"os.environ['CUDA_VISIBLE_DEVICES'] = {mask!r}")
    assert (f"is {mask!r}, which hides all" in notebook.run("%gpu_pool -n 1").text) == is_told


def test_chosen_gpus_count_within_the_mask_and_replacements_keep_theirs(notebook):
    notebook.run("os.environ['CUDA_VISIBLE_DEVICES'] = '3,1,2'\n%gpu_pool --gpus 2,0 -n 3")
    expected = [(2, "2"), (0, "3"), (2, "2")]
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


def groups(notebook, magic="%%gpu_all -o seen"):
    notebook.run(f"{magic}\nme = nbgpu.worker()\nme.gpu, me.gpus, os.environ['CUDA_VISIBLE_DEVICES']")
    return notebook.value("list(seen)")


def test_a_number_comes_with_the_order_in_which_it_is_meant(notebook):
    cell = notebook.run("%gpu_pool --gpus 2 --env CUDA_DEVICE_ORDER=FASTEST_FIRST")
    assert "CUDA_DEVICE_ORDER=FASTEST_FIRST in env (--env) has no effect" in cell.stderr
    assert groups(notebook) == [(2, (2,), "2")]
    assert notebook.value("list(nbgpu.map(os.getenv, ['CUDA_DEVICE_ORDER']))") == ["PCI_BUS_ID"]
    assert notebook.value("os.getenv('CUDA_DEVICE_ORDER')") is None


def test_workers_with_two_gpus_keep_them_when_replaced_or_isolated(notebook):
    notebook.run("os.environ['CUDA_VISIBLE_DEVICES'] = '3,1,2,0'\n%gpu_pool --gpus-per-worker 2")
    expected = [(0, (0, 1), "3,1"), (2, (2, 3), "2,0")]
    assert groups(notebook) == expected
    notebook.fail("%%gpu_all --on 1\nos._exit(1)")
    assert groups(notebook) == expected
    assert set(groups(notebook, "%%gpu_map i in range(2) -o seen --isolate")) == set(expected)


def test_workers_share_a_group_in_the_order_given_and_a_wrong_count_costs_none(notebook):
    notebook.run("%gpu_pool --gpus 3,1 --gpus-per-worker 2 --per-gpu 2")
    notebook.run("%%gpu_all\nkept = 7")
    assert "does not divide the pool's 4 GPUs" in notebook.attempt("%gpu_pool --gpus-per-worker 3").stderr
    assert "On a Ray cluster each" in notebook.attempt("%gpu_pool --gpus-per-worker 2 --ray auto").stderr
    assert groups(notebook) == [(3, (3, 1), "3,1")] * 2
    assert notebook.value("list(nbgpu.map(lambda i: kept, [0]))") == [7]


def test_auto_begins_with_a_worker_for_each_group_and_adds_only_to_those(notebook):
    notebook.run("%gpu_pool --gpus-per-worker 2 --per-gpu auto")
    expected = {(0, (0, 1), "0,1"), (2, (2, 3), "2,3")}
    assert notebook.value("len(nbgpu.default_pool().status())") == 2
    assert set(groups(notebook, "%%gpu_map i in range(2000) -o seen")) == expected


def test_the_status_and_a_lack_of_memory_tell_of_all_of_a_workers_gpus(notebook):
    notebook.run("cards = fake_nvml.install()\npool = nbgpu.Pool(gpus=[1, 2], gpus_per_worker=2)")
    notebook.run("pid = pool.apply(os.getpid)")
    notebook.run("for n in (1, 2): cards[n].processes[pid], cards[n].load = n * 2**30, n * 25")
    status = notebook.value("[(w.gpu, w.gpus, w.memory, w.memory_total, w.load) for w in pool.status()]")
    assert status == [(1, (1, 2), 3 * GIB, 32 * GIB, 0.5)]
    assert "GPUs 1,2 (Fake GPU)" in notebook.value("repr(pool.status())")
    cell = notebook.fail("%%gpu_map i in [0] --pool pool\nraise RuntimeError('CUDA out of memory')")
    notebook.run("pool.terminate()")
    shown = cell.traceback + cell.text  # IPython 7 has no notes in its tracebacks.
    assert "GPU 1 (Fake GPU) has 15.0 GiB free" in shown and "GPU 2 (Fake GPU) has 14.0 GiB free" in shown


@pytest.mark.parametrize(("per_gpu", "library"), [(1, "nccl"), (2, "gloo")])
def test_ranks_with_groups_of_their_own_use_nccl(notebook, per_gpu, library):
    notebook.run(f"%gpu_pool --gpus 0,1 --gpus-per-worker 2 --per-gpu {per_gpu}")
    notebook.run("""%%gpu_setup
import torch.distributed
asked, torch.distributed.is_nccl_available = [], lambda: True
torch.distributed.init_process_group = lambda library, **_: asked.append(library)
""")
    notebook.run("%%gpu_all --distributed -o seen\nasked, os.environ['LOCAL_RANK']")
    assert notebook.value("list(seen)") == [([library], "0")] * per_gpu
