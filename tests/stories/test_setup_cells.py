"""Setup cells that are edited, run again and replayed."""

import contextlib
import gzip
import os
import sys
from pathlib import Path

import pytest

from tests.kernel import wait_until
from tests.stories.marks import Marks


def set_up(notebook, *cells):
    for cell_id, code in cells:
        notebook.run(f"%%gpu_setup\n{code}", cell_id=cell_id)


def in_every_worker(notebook, expression):
    notebook.run(f"%%gpu_all -o r\n{expression}")
    return notebook.value("list(r)")


def test_a_replacement_replays_the_steps_as_they_ran_and_a_restart_as_they_stand(notebook, forget):
    set_up(notebook, ("a", "scale = 2"), ("b", "weight = scale * 10"), ("a", "scale = 3"))
    notebook.fail("nbgpu.map(os._exit, [3])")
    assert in_every_worker(notebook, "scale, weight") == [(3, 20)] * 2
    assert notebook.value("nbgpu.map(lambda _: (scale, weight), [0], isolate=True)") == [(3, 20)]
    notebook.run("%gpu_pool restart")
    notebook.fail("nbgpu.map(os._exit, [3])")
    assert in_every_worker(notebook, "scale, weight") == [(3, 30)] * 2


def test_an_edit_that_was_undone_stays_undone(notebook, forget):
    set_up(notebook, ("a", "modes = []"), *[("b", f"modes.append({mode})") for mode in (1, 2, 1)])
    notebook.run("%gpu_pool restart")
    assert in_every_worker(notebook, "modes") == [[1]] * 2


def test_a_restart_does_not_run_code_that_was_removed(notebook, forget):
    set_up(notebook, ("a", "size, debug = 2, True"), ("a", "size = 3"))
    notebook.run("%gpu_pool restart")
    assert in_every_worker(notebook, "size, 'debug' in globals()") == [(3, False)] * 2
    notebook.run("debug = 'the notebook has it'")
    assert in_every_worker(notebook, "debug") == ["the notebook has it"] * 2


def test_a_cell_that_is_rewritten_to_use_what_it_had_bound_is_a_further_step(notebook, forget):
    set_up(notebook, ("a", "modes = []"), ("a", "modes.append(1)"), ("a", "modes.append(2)"))
    notebook.run("%gpu_pool restart")
    assert in_every_worker(notebook, "modes") == [[2]] * 2


def test_a_model_that_was_loaded_several_times_is_loaded_once_by_a_new_process(notebook, forget, marks):
    set_up(notebook, *[("a", "model = mark('loaded')")] * 3)
    notebook.run("nbgpu.map(abs, [0], isolate=True)")
    assert marks.count("loaded") == 3 * 2 + 1


def test_a_later_setup_cell_does_not_reach_the_retry_of_an_earlier_call(notebook, forget, marks):
    set_up(notebook, ("a", "weights = ['old']"))
    notebook.run("""
def predict(i):
    if mark(i) == 1:
        until("asked"), time.sleep(0.5)
        raise OSError
    return weights[0]
job = nbgpu.map(predict, [0], retries=1, background=True)""")
    marks.wait(0)
    notebook.run("mark('asked')\nget_ipython().run_cell_magic('gpu_setup', '', 'weights[0] = 0')")
    assert (notebook.value("list(job.result())"), in_every_worker(notebook, "weights")) == (
        ["old"],
        [[0]] * 2,
    )


def test_an_open_imap_goes_on_with_the_names_of_its_time(notebook, forget):
    set_up(notebook, ("a", "weights = 'old'\ndef predict(): return weights"))
    notebook.run("values = nbgpu.imap(lambda i: predict(), range(3000))\nfirst = next(values)")
    for version in ("newer", "newest"):
        assert not notebook.run(f"%%gpu_setup\nweights = {version!r}").stderr
    notebook.fail("nbgpu.map(os._exit, [3])")
    assert in_every_worker(notebook, "predict()") == ["newest"] * 2
    assert notebook.value("{first, *values}") == {"old"}


def test_what_a_failed_setup_cell_has_changed_in_place_is_in_every_worker(notebook, forget):
    set_up(notebook, ("a", "modes = []"))
    notebook.fail("%%gpu_setup\nmodes.append(1)\nother = 2\ntypo")
    notebook.fail("nbgpu.map(os._exit, [3])")
    assert in_every_worker(notebook, "modes, 'other' in globals()") == [([1], False)] * 2
    notebook.run("%gpu_pool restart")
    assert in_every_worker(notebook, "modes") == [[]] * 2


def test_a_setup_cell_that_fails_in_one_worker_leaves_all_alike(notebook, forget):
    set_up(notebook, ("a", "modes = []"))
    cell = notebook.fail("%%gpu_setup\nmodes.append(1 / nbgpu.worker().index)")
    assert "so the workers are replaced" in cell.text
    assert in_every_worker(notebook, "modes") == [[]] * 2
    notebook.run("%%gpu_all\ntrained = 1")
    assert (
        "restart evens them out" in notebook.fail("%%gpu_setup\nmodes.append(1 / nbgpu.worker().index)").text
    )
    assert in_every_worker(notebook, "trained") == [1] * 2


def test_a_setup_cell_tells_of_an_open_imap_that_it_may_reach(notebook, forget):
    set_up(notebook, ("a", "weights = ['old']"))
    notebook.run("values = nbgpu.imap(lambda i: weights, range(10_000))\nnext(values)")
    assert "imap" not in notebook.run("%%gpu_setup\nunrelated = 1").text
    assert "An imap that uses `weights`" in notebook.run("%%gpu_setup\nweights[0] = 'new'").stderr


def test_an_item_that_rebinds_a_lasting_name_is_told_so(notebook, forget):
    set_up(notebook, ("a", "total, parts = 0, []\nfor step in range(2): pass"))
    assert "lasting name `total`" in notebook.run("%%gpu_map i in range(1, 3)\ntotal += i\ni").stderr
    assert not notebook.run("%%gpu_map i in range(2) -o r\nparts += [i]\nstep = i\nstep").stderr


def test_a_replacement_tells_what_items_had_built_up(notebook, forget):
    set_up(notebook, ("a", "seen = []"))
    notebook.run("%%gpu_map i in range(4)\nseen.append(i)")
    assert "its items had added to `seen`" in notebook.fail("nbgpu.map(os._exit, [1])").text


@pytest.mark.parametrize("edit", ["config['size'] = 2", "config = dict(size=2)"])
def test_a_variable_that_has_changed_since_a_setup_cell_copied_it_is_named_once(notebook, forget, edit):
    notebook.run("config = dict(size=1)")
    set_up(notebook, ("a", "model = [config['size']]"), ("b", "other = 1"))
    notebook.run("config = dict(size=1)")
    assert not notebook.run("r = nbgpu.map(lambda _: model, [0])").text.count("has changed")
    notebook.run(edit)
    texts = [
        notebook.run(f"r = nbgpu.map(lambda _: {name}, [0])").text for name in ("other", "model", "model")
    ]
    assert ["`config` has changed since a setup step" in text for text in texts] == [False, True, False]


@pytest.mark.local
def test_a_changed_variable_does_not_destroy_what_gpu_all_has_built(light_notebook):
    notebook = light_notebook()
    notebook.run("import os\n%gpu_pool -n 2")
    notebook.run("%%gpu_all\ntrained = 1")
    notebook.run("os.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'")
    assert "has changed" not in notebook.run("%%gpu_all\ntrained").text
    notebook.run("os.environ['MKL_VERBOSE'] = '0'")
    assert "MKL_VERBOSE has changed" in notebook.run("%%gpu_all\ntrained").stderr
    assert in_every_worker(notebook, "trained, os.environ.get('MKL_VERBOSE')") == [(1, None)] * 2
    notebook.run("%gpu_pool restart")
    assert in_every_worker(notebook, "os.environ.get('MKL_VERBOSE')") == ["0"] * 2


@pytest.mark.parametrize("ending", ["%gpu_pool stop", "%gpu_pool restart"])
def test_a_worker_that_is_stopped_closes_its_files_and_runs_its_exit_handlers(
    light_notebook, pool_options, ending
):
    notebook = light_notebook()
    marks = Marks(notebook)
    notebook.run(f"import atexit, gzip\n%gpu_pool {pool_options}")
    notebook.run(
        "%%gpu_all\natexit.register(mark, 'left')\nlog = gzip.open(f'{nbgpu.worker().index}.gz', 'wt')"
    )
    notebook.run("nbgpu.map(lambda i: log.write(str(i)), range(4))")
    notebook.run(ending)
    written = b"".join(gzip.decompress(path.read_bytes()) for path in notebook.folder.glob("*.gz"))
    assert (sorted(written.decode()), marks.count("left")) == (list("0123"), 2)


def test_an_isolated_process_flushes_its_files_and_runs_its_exit_handlers(notebook, forget, marks):
    notebook.run("import atexit")
    notebook.run(
        "%%gpu_map i in range(2) --isolate\natexit.register(mark, 'left')\n"
        "sys.kept = open(f'{i}.txt', 'w')\nsys.kept.write('text')"
    )
    assert ([path.read_text() for path in notebook.folder.glob("*.txt")], marks.count("left")) == (
        ["text"] * 2,
        2,
    )


@pytest.mark.local
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_stopped_pool_frees_what_its_setup_captured(light_notebook):
    notebook = light_notebook()
    notebook.run("import gc, nbgpu, numpy as np\ndata = np.random.rand(4 << 20)\npool = nbgpu.Pool(1)")
    notebook.run("%%gpu_setup --pool pool\nmine = data")
    descriptors = Path(f"/proc/{notebook.process.pid}/fd")

    def has_shared_memory():
        with contextlib.suppress(FileNotFoundError):
            return any(
                "memfd:nbgpu" in os.readlink(path) and path.stat().st_size > 1 << 24
                for path in descriptors.iterdir()
            )
        return True

    assert has_shared_memory()
    notebook.run("pool.terminate()\ndel data\ngc.collect()")
    wait_until(lambda: not has_shared_memory())


def test_a_name_that_looks_like_one_of_torch_compiles_lasts_too(notebook, forget):
    set_up(notebook, ("a", "resnet_18_c10 = 'lasting'"))
    assert in_every_worker(notebook, "resnet_18_c10") == ["lasting"] * 2
