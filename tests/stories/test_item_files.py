"""Items that meet in a file take turns at it, and libraries' own files hold nothing up."""

import importlib.util

import pytest

from tests.stories.libraries import OFFLINE
from tests.stories.marks import Marks

pytestmark = pytest.mark.local

TOOLS = """
import pathlib, shutil, numpy as np, torch
shutil.rmtree("d", ignore_errors=True); os.mkdir("d")
def meet(): mark("here"); until("here", 2)
def pause(): time.sleep(0.1)  # The tests hold without it, but it lets the other item come between.
"""
# What each needs, saves the number `k` with, and reads it back with.
WRITERS = {
    "open": ("", "pathlib.Path('d/x').write_text(str(k))", "int(open('d/x').read())"),
    "torch": ("", "torch.save(k, 'd/x')", "torch.load('d/x', weights_only=True)"),
    "a rename": ("", "np.save(f'd/{k}', k); os.replace(f'd/{k}.npy', 'd/x')", "int(np.load('d/x'))"),
}
IN_C = {
    "safetensors": (
        "import safetensors\nfrom safetensors.torch import save_file",
        "save_file({'k': torch.tensor(k)}, 'd/x')",
        "int(safetensors.safe_open('d/x', 'pt').get_tensor('k'))",
    ),
    "pyarrow": (
        "import pandas as pd",
        "pd.DataFrame({'k': [k]}).to_parquet('d/x')",
        "int(pd.read_parquet('d/x').k[0])",
    ),
    "h5py": (
        "import h5py\ndef save(k):\n  with h5py.File('d/x', 'w') as file: file['k'] = k\n"
        "def load():\n  with h5py.File('d/x') as file: return int(file['k'][()])",
        "save(k)",
        "load()",
    ),
    "xgboost": (
        "import xgboost",
        "xgboost.train({}, xgboost.DMatrix([[0]], [0]), k + 1).save_model('d/x.json')",
        "xgboost.Booster(model_file='d/x.json').num_boosted_rounds() - 1",
    ),
    "lightgbm": (
        "import lightgbm\ndef data(): return lightgbm.Dataset(np.arange(99.0)[:, None], np.arange(99.0))",
        "lightgbm.train({'verbose': -1}, data(), k + 1).save_model('d/x')",
        "lightgbm.Booster(model_file='d/x').num_trees() - 1",
    ),
    "polars": (
        "import polars as pl",
        "pl.DataFrame({'k': [k]}).write_parquet('d/x')",
        "pl.read_parquet('d/x')['k'][0]",
    ),
    "cv2": (
        "import cv2",
        "cv2.imwrite('d/x.png', np.full((1, 1), k, 'u1'))",
        "int(cv2.imread('d/x.png').max())",
    ),
    "soundfile": (
        "import soundfile",
        "soundfile.write('d/x.wav', np.zeros(k + 1), 8000)",
        "len(soundfile.read('d/x.wav')[0]) - 1",
    ),
}
FORMS = {
    "heading": "%%gpu_map k in range(2) -o r\nwork(k)",
    "futures": "r = [each.result() for each in [nbgpu.default_pool().submit(work, k) for k in range(2)]]",
    "loop": "%%gpu_map\nr = []\nfor k in range(2):\n  r.append(work(k))",
}


def reads_its_own(notebook, marks, form, before, save, load):
    work = f"def work(k):\n  meet()\n  {save}\n  pause()\n  return {load}"
    notebook.run(f"{TOOLS}\n{before}\n{work}")
    assert "Warning" not in notebook.run(FORMS[form]).text
    assert notebook.value("list(r)") == [0, 1]
    marks.clear("here")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", WRITERS)
def test_each_reads_back_what_it_has_saved(notebook, marks, name, form):
    reads_its_own(notebook, marks, form, *WRITERS[name])


@pytest.mark.slow
@pytest.mark.parametrize("package", IN_C)
def test_so_it_does_with_a_library_that_writes_in_c(notebook, marks, package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    for form in ("heading", "loop"):
        reads_its_own(notebook, marks, form, *IN_C[package])


def test_items_that_share_a_scratch_folder_take_turns_at_that(notebook, marks):
    notebook.run(TOOLS)
    body = "os.makedirs('d/s', exist_ok=True); np.save(f'd/s/{k}', k); meet()\nv = np.load(f'd/s/{k}.npy')"
    notebook.run(f"%%gpu_map k in range(8) -o r\n{body}; shutil.rmtree('d/s')\nint(v)")
    assert notebook.value("list(r)") == list(range(8))


@pytest.mark.parametrize("before", ["rows.touch()", ""])
def test_items_that_read_extend_and_write_a_file_lose_no_row(notebook, marks, before):
    notebook.run(f"{TOOLS}\nrows = pathlib.Path('d/rows')\n{before}")
    body = "old = rows.read_text() if rows.exists() else ''; meet()\nrows.write_text(old + str(k))"
    notebook.run(f"%%gpu_map k in range(6) -o r\n{body}")
    assert notebook.value("sorted(rows.read_text())") == list("012345")


def test_items_may_each_make_a_folder_unless_it_is_there(notebook, marks):
    notebook.run(TOOLS)
    body = "if not os.path.exists('d/a'): meet(); os.makedirs('d/a')\nmark('made'); until('made', 2); k"
    notebook.run(f"%%gpu_map k in range(2) -o r\n{body}")
    assert notebook.value("list(r)") == [0, 1]


def test_an_item_that_makes_a_folder_twice_fails(notebook):
    body = "if not os.path.exists('a'): os.mkdir('a')\ntry: os.mkdir('a')\nfinally: os.rmdir('a')"
    assert notebook.fail(f"%%gpu_map k in range(1)\n{body}").error == "FileExistsError"


def test_items_that_need_each_others_files_do_not_wait_for_good(notebook, marks):
    notebook.run(TOOLS)
    notebook.run("%%gpu_map k in range(2) -o r\nnp.save(f'd/{k}', k); meet(); np.save(f'd/{1 - k}', k); k")
    assert notebook.value("list(r), int(np.load('d/0.npy') - np.load('d/1.npy'))") == ([0, 1], 0)


def test_a_dead_workers_file_is_free(notebook, marks):
    notebook.run(TOOLS)
    body = "if k == 0: np.save('d/x', k); meet(); pause(); os._exit(1)\nmeet(); np.save('d/x', k); k"
    notebook.run(f"%%gpu_map k in range(2) -o r --keep-going\n{body}")
    assert notebook.value("r.completed") == {1: 1}


def test_items_that_append_or_lock_for_themselves_run_side_by_side(notebook, marks):
    notebook.run(f"{TOOLS}\nfrom filelock import FileLock")
    body = "print(k, file=open('d/log', 'a'))\nwith FileLock('d/lock'): np.save('d/x', k)\nmeet()"
    assert not notebook.run(f"%%gpu_map k in range(2)\n{body}").text


def test_a_long_wait_is_told_of(notebook, marks):
    notebook.run(TOOLS)
    cell = notebook.start("%%gpu_map k in range(2)\nnp.save('d/best', k); until('go')")
    notebook.wait_for(lambda: "items take turns, as they meet in `best.npy`" in cell.stdout)
    marks.set("go")
    assert notebook.finish(cell).error is None


@pytest.mark.libraries
@pytest.mark.parametrize("form", ["heading", "loop"])
def test_each_has_a_default_folder_of_its_own_for_tensorboard(notebook, marks, form):
    work = "def work(k):\n  meet()\n  with SummaryWriter(comment='c') as writer: return writer.log_dir"
    notebook.run(f"{TOOLS}\nfrom torch.utils.tensorboard import SummaryWriter\n{work}")
    assert not notebook.run(FORMS[form]).text
    assert notebook.value("len(set(r)), [len(os.listdir(each)) for each in r]") == (2, [1, 1])


CACHES = {
    "joblib": ("import joblib\ncached = joblib.Memory('d', verbose=0).cache(np.square)", "cached(3)"),
    "datasets": (
        "import datasets as ds\npathlib.Path('d/rows.csv').write_text('a\\n1\\n2')",
        "ds.disable_progress_bars(); ds.Dataset.from_csv('d/rows.csv', cache_dir='d/cache').map(dict)",
    ),
    "torch": (
        "os.environ['TORCHINDUCTOR_CACHE_DIR'] = os.path.abspath('d')",
        "torch.compile(torch.sin)(torch.ones(2))",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("package", CACHES)
def test_a_librarys_cache_keeps_no_pass_waiting(new_notebook, package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    notebook, (before, use) = new_notebook(**OFFLINE), CACHES[package]
    marks = Marks(notebook)
    notebook.run(f"{TOOLS}\n{before}\n%gpu_pool start -n 2")
    assert "nbgpu: " not in notebook.run(f"%%gpu_map\nfor k in range(2):\n  mark('ran'); {use}; meet()").text
    assert marks.count("ran") == 2 and notebook.value("len(os.listdir('d'))")


LIGHTNING = """
import logging, warnings, lightning as L
from lightning.pytorch.callbacks import ModelCheckpoint
logging.getLogger("lightning.pytorch").setLevel("ERROR"); warnings.simplefilter("ignore")
class Net(L.LightningModule):
    def __init__(self, k=0):
        super().__init__()
        self.w = torch.nn.Parameter(torch.tensor(float(k)))
    def training_step(self, batch): return self.w * 0
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 1)
def fold(k, name, **options):
    best = ModelCheckpoint("d/best", name, enable_version_counter=False)
    quiet = dict(enable_progress_bar=False, enable_model_summary=False, accelerator="cpu")
    trainer = L.Trainer(max_steps=1, callbacks=[best], default_root_dir="d", **quiet, **options)
    trainer.fit(Net(k), [0])
    pause()
    return Net.load_from_checkpoint(best.best_model_path).w.item(), trainer.logger and trainer.logger.version
"""


@pytest.mark.slow
def test_lightnings_folds_load_their_own_weights_and_get_the_plain_loops_versions(notebook, marks):
    notebook.run(f"{TOOLS}\n{LIGHTNING}")
    notebook.run("%%gpu_map\nr = []\nfor k in range(3):\n  r.append(fold(k, 'best', logger=False))")
    assert notebook.value("r") == [(k, None) for k in range(3)]
    for first in (0, 3):
        loop = f"for k in range(3):\n  r.append(fold(k, f'fold{{k}}'))\n  mark({first}); until({first}, 2)"
        assert "nbgpu: " not in notebook.run(f"%%gpu_map\nr = []\n{loop}").text
        assert notebook.value("r") == [(k, first + k) for k in range(3)] and marks.count(first) == 3
    notebook.run("%%gpu_map k in range(2) -o r\nmeet(); fold(k, f'item{k}')")
    assert notebook.value("sorted(version for _, version in r)") == [6, 7]
