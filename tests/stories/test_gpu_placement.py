"""What one real GPU can show of the code for several."""

import pytest

pytestmark = pytest.mark.gpu


def test_a_worker_is_pinned_by_number_to_the_right_card(new_notebook):
    notebook = new_notebook(CUDA_VISIBLE_DEVICES="0")
    notebook.run("import nbgpu, os, torch\n%gpu_pool --gpus-per-worker 1")
    notebook.run("card = lambda: (torch.cuda.device_count(), str(torch.cuda.get_device_properties(0).uuid))")
    notebook.run("%%gpu_all -o r\nos.environ['CUDA_VISIBLE_DEVICES'], nbgpu.worker().gpus, card()")
    ((mask, gpus, card),) = notebook.value("list(r)")
    assert (mask.isdecimal(), gpus, card) == (True, (0,), notebook.value("card()"))
    assert "the pool has only GPU 0" in notebook.attempt("%gpu_pool --gpus-per-worker 2").stderr


def test_what_cupy_has_cached_is_given_back_after_a_failed_item(notebook):
    pytest.importorskip("cupy")
    notebook.run("""
import cupy
def cached(i):
    if i == 0:
        cupy.empty(1 << 28, "uint8")
        raise ValueError(cupy.get_default_memory_pool().total_bytes())
    return cupy.get_default_memory_pool().total_bytes()
with nbgpu.Pool(1) as pool:
    r = pool.map(cached, range(2), keep_going=True)
""")
    assert notebook.value("r.errors[0].args[0], r[1]") == (1 << 28, 0)
