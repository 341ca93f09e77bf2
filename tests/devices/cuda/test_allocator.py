"""A worker's cached memory and pending errors on two GPUs, with a stand-in for torch."""

import contextlib
import gc
import sys
from types import SimpleNamespace

import pytest

from nbgpu._devices import MemoryCache, memory, pending_error
from nbgpu._devices.cuda import driver

GIB = 2**30


@pytest.fixture
def cuda(monkeypatch):
    def stats(gpu):
        sizes = {"allocated_bytes": cuda.allocated, "reserved_bytes": cuda.reserved[gpu]}
        return {name: {"all": {"current": size}} for name, size in sizes.items()}

    @contextlib.contextmanager
    def device(gpu):
        cuda.current = gpu
        try:
            yield
        finally:
            cuda.current = 0

    def synchronize():
        if cuda.current in cuda.broken:
            raise RuntimeError("CUDA error: device-side assert triggered")

    cuda = SimpleNamespace(
        **{"reserved": [0, 0], "allocated": 0, "current": 0, "broken": [], "contexts": [0, 1]},
        is_initialized=lambda: True,
        current_device=lambda: cuda.current,
        get_device_properties=lambda gpu: SimpleNamespace(total_memory=16 * GIB),
        memory_stats_as_nested_dict=stats,
        empty_cache=lambda: setattr(cuda, "reserved", [0, 0]),
        synchronize=synchronize,
    )
    native = SimpleNamespace(_cuda_hasPrimaryContext=lambda gpu: gpu in cuda.contexts)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda, _C=native))
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    monkeypatch.setattr(driver, "library", lambda: None)
    monkeypatch.setattr(memory, "on", device)
    return cuda


def test_memory_that_is_cached_only_on_the_second_gpu_counts_and_is_given_back(cuda):
    cache, cuda.reserved = MemoryCache((0, 1)), [0, 3 * GIB]
    cache.after_item(failed=False)
    assert (cache.peak, cuda.reserved) == (3 * GIB, [0, 0])
    cuda.reserved = [0, 1]
    cache.after_call(has_lasting=False)
    assert cuda.reserved == [0, 0]


def test_garbage_is_collected_only_for_memory_beyond_the_calls_copy(cuda, monkeypatch):
    cache, collections = MemoryCache((0,)), []
    monkeypatch.setattr(gc, "collect", lambda: collections.append(cuda.allocated))
    for cuda.allocated in (4 * GIB, 4 * GIB, 5 * GIB, 5 * GIB):
        cache.after_item(failed=False, copied=4 * GIB)
    cuda.allocated = 2 * GIB  # The copy has gone, but for a part in a reference cycle.
    cache.after_call(has_lasting=False)
    assert collections == [5 * GIB, 2 * GIB]


def test_a_fault_on_the_second_gpu_is_found_but_an_unused_gpu_is_left_alone(cuda):
    assert pending_error((0, 1)) is None
    cuda.broken = [1]
    assert str(pending_error((0, 1))) == "CUDA error: device-side assert triggered"
    cuda.contexts = [0]
    assert pending_error((0, 1)) is None
