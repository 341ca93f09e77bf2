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


@pytest.mark.local
def test_a_block_that_was_only_exported_can_go_through_the_workers_host(notebook):
    notebook.run("""
import pickle, torch
from nbgpu._devices import memory
from nbgpu._transfer.buffers import BufferCache
from nbgpu._transfer.gpu_map import GpuMap
from nbgpu._transfer.payload import Route
from nbgpu._transfer.routing import ship
from nbgpu._transfer.serializer import Serializer
x = torch.arange(5_000_000, dtype=torch.int32, device="cuda")
serializer = Serializer(Route(True, frozenset([memory.uuid(0)])))
serializer.dump(x)
(payload,), lent = ship([serializer.draft()], serializer.route, again=False)
def fetch(block):
    with memory.on(0):
        return BufferCache(GpuMap(0))._download(pickle.loads(block)).data
(data,) = nbgpu.map(fetch, [pickle.dumps(payload.blocks[0])])
""")
    assert notebook.value("payload.blocks[0].segment, data == x.cpu().numpy().tobytes()") == (None, True)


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
