"""What one real GPU can show of how nbgpu chooses among several, and checks them."""

import pytest

pytestmark = pytest.mark.gpu


def test_results_go_to_the_pools_gpu_until_the_notebook_has_a_context_on_its_own(new_notebook):
    notebook = new_notebook()
    notebook.run("""
import dataclasses, torch
from nbgpu._devices import placement, visible_gpus
from nbgpu._devices.cuda.libraries import has_context
own = visible_gpus()[0]
pools = dataclasses.replace(own, uuid="another card")
landing = lambda: (has_context(0), placement.gpu_for_results([own], [(pools,)]).uuid)
""")
    assert notebook.value("landing()") == (False, "another card")
    notebook.run("torch.cuda.init()")
    assert notebook.value("landing()") == (False, "another card")
    notebook.run("torch.ones(1, device='cuda')")
    assert notebook.value("landing()") == (True, notebook.value("own.uuid"))


def test_a_fault_is_found_on_a_gpu_that_is_not_the_current_one(new_notebook):
    notebook = new_notebook()
    notebook.run("""
import concurrent.futures, torch
from nbgpu import _devices as devices
def elsewhere(gpus):
    with concurrent.futures.ThreadPoolExecutor(1) as thread:  # A new thread has no current context.
        return str(thread.submit(devices.pending_error, gpus).result())
before = elsewhere([0]), torch.cuda.is_initialized()
ones, index = torch.ones(2, device="cuda"), torch.tensor([9], device="cuda")
""")
    assert notebook.value("before, elsewhere([0])") == (("None", False), "None")
    notebook.attempt("picked = ones[index]")
    assert "device-side assert" in notebook.value("elsewhere([0])")
