"""Blocks on their way to a worker with two GPUs, whose memory is the host's in disguise."""

import contextlib
import ctypes
import sys
import weakref
import zlib

import pytest
import torch

from nbgpu import TransferError
from nbgpu import _devices as devices
from nbgpu._backends.local.backend import LocalBackend
from nbgpu._devices import host, host_memory
from nbgpu._transfer.memory import room, segments
from nbgpu._transfer.memory.buffers import BufferCache
from nbgpu._transfer.memory.gpu_map import GpuMap
from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.memory.routing import Draft, make_payloads
from nbgpu._worker import gpu_blocks
from nbgpu._worker.gpu_blocks import GpuBlocks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")

SIZE = 16 << 20  # enough to be exported where it lies
SPLIT, GATHERED, SWAPPED = GpuMap(0, {0: 0, 1: 1}), GpuMap(0), GpuMap(0, {0: 1, 1: 0})
ONE_WORKER = Route(True, frozenset(["GPU-0", "GPU-1"]), same_gpus=True)
TWO_WORKERS = Route(True, ONE_WORKER.gpus | {"GPU-2", "GPU-3"})
BY_HOST = ONE_WORKER.by_host()


class Gpus:
    """Stands in for the driver, and lets each GPU touch only its own memory."""

    def __init__(self, patch):
        self.homes, self.entered = {}, []
        patch(devices, "allocate", self.allocate)
        patch(devices, "borrow", self.borrow)
        patch(devices, "free_memory", lambda gpu: 1 << 30)
        patch(devices, "Checksums", lambda gpu, windows: Sums(self, gpu, windows))
        functions = {
            "on": self.on,
            "uuid": "GPU-{}".format,
            "synchronize": lambda: None,
            "finish_copies": lambda: None,
            "copy": lambda target, source, size: host.copy(self.here(target), self.here(source), size),
            "from_host": lambda target, source, size: host.copy(self.here(target), source, size),
            "from_file": lambda target, file, start, size: host.read(self.here(target), file, start, size),
            "to_host": lambda gpu, target, source, size: host.copy(target, self.at(gpu, source), size),
            "export": lambda gpu, address, _: devices.memory.Export(f"GPU-{gpu}", b"%d" % address, 0),
            "Import": lambda gpu, handle: type(
                "Import", (), {"address": self.at(gpu, self.here(int(handle)))}
            ),
        }
        for name, function in functions.items():
            patch(devices.memory, name, function)

    def allocate(self, gpu, size):
        storage = torch.zeros(size, dtype=torch.uint8).untyped_storage()
        self.homes[storage.data_ptr()] = gpu
        return storage

    def borrow(self, gpu, address, size, owner):
        content = (ctypes.c_ubyte * size).from_address(self.at(gpu, address))
        return torch.frombuffer(content, dtype=torch.uint8).untyped_storage()

    @contextlib.contextmanager
    def on(self, gpu):
        self.entered.append(gpu)
        yield
        self.entered.pop()

    def at(self, gpu, address):
        assert self.homes[address] == gpu
        return address

    def here(self, address):
        return self.at(self.entered[-1], address)

    def send(self, route, *, shared=False):
        """The blocks of a model whose first half is on GPU 0 and full of 1, and the other on 1 and of 2."""
        self.model = [self.allocate(gpu, SIZE).fill_(gpu + 1) for gpu in (0, 1)]
        views = [View(s.data_ptr(), (SIZE,), (1,), 1, gpu, s, None) for gpu, s in enumerate(self.model)]
        draft = Draft(b"", views, True, read_only=2 * shared)
        return dict(enumerate(make_payloads([draft], route, again=True).payloads[0].blocks))

    def seen(self, memories):
        return [(self.homes[memory.address], memory.storage()[SIZE - 1]) for memory in memories.values()]


class Sums:
    def __init__(self, gpus, gpu, windows):
        self.windows = [(gpus.at(gpu, address), size) for address, size in windows]

    def start(self):
        return self.read

    def read(self):
        return [zlib.crc32(host.at(*window)) for window in self.windows]


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr(gpu_blocks, "_kept", {})
    monkeypatch.setattr(room, "_gpu_copies", {})
    segments.forget_all()
    return Gpus(monkeypatch.setattr)


def opened(blocks, gpu_map):
    memories = {}
    return memories, GpuBlocks(blocks, memories, BufferCache(gpu_map, repeated=True), is_checked=True)


@pytest.mark.parametrize("route", [ONE_WORKER, TWO_WORKERS, BY_HOST], ids=["ipc", "both", "host"])
@pytest.mark.parametrize("gpu_map", [SPLIT, GATHERED, SWAPPED], ids=["split", "gathered", "swapped"])
def test_a_write_on_either_gpu_is_found_and_undone(gpus, route, gpu_map):
    memories, copy = opened(gpus.send(route), gpu_map)
    expected = [(gpu_map.target(0), 1), (gpu_map.target(1), 2)]
    for number in (1, 0, 1):
        assert (gpus.seen(memories), copy.written()) == (expected, set())
        memories[number].storage()[SIZE - 1] = 9
        assert copy.written() == {number}
        copy.renew([0, 1], {number})
    assert [storage[SIZE - 1] for storage in gpus.model] == [1, 2]


def test_the_only_worker_shares_both_halves_in_place_with_no_copy_on_the_host(gpus):
    blocks = gpus.send(ONE_WORKER, shared=True)
    assert [(block.segment, block.data) for block in blocks.values()] == [(None, None)] * 2
    memories, _ = opened(blocks, SPLIT)
    assert [memory.address for memory in memories.values()] == [each.data_ptr() for each in gpus.model]


@pytest.mark.parametrize(
    ("assignments", "tried", "expected"),
    [
        ([(0, 1), (0, 1)], [0, 1], [(True, False), (True, False)]),
        ([(0, 1)], [0], [(True, False), (False, True)]),
        ([(0, 1), (2, 3)], [0, 1], [(True, True), (True, True)]),
        ([(0, 1), (2, 3)], [0], [(True, True), (False, True)]),
    ],
)
def test_a_copy_on_the_host_is_left_out_only_if_all_workers_can_import(
    gpus, monkeypatch, assignments, tried, expected
):
    monkeypatch.setattr(devices, "can_share", lambda gpu: gpu.index in tried)
    cards = [devices.Gpu(index, f"GPU-{index}", "Fake GPU", 1 << 30) for index in range(4)]
    backend = LocalBackend(
        [tuple(cards[index] for index in assignment) for assignment in assignments], cards, {}
    )
    blocks = gpus.send(backend.route_out()).values()
    assert [(bool(block.export), bool(block.segment)) for block in blocks] == expected


def test_shared_data_stays_for_the_next_call_only_on_the_gpu_where_that_wants_it(gpus):
    blocks = gpus.send(BY_HOST, shared=True)
    first, second = opened(blocks, SPLIT)[0], opened(blocks, GATHERED)[0]
    assert gpus.seen(second) == [(0, 1), (0, 2)]
    assert [second[number] is first[number] for number in blocks] == [True, False]


def send_one(gpus, storage, route, *, shared=True):
    """The block of a variable `model`. It is on the host unless `gpus` has allocated it."""
    view = View(
        storage.data_ptr(), (len(storage),), (1,), 1, gpus.homes.get(storage.data_ptr()), storage, None
    )
    draft = Draft(b"", [view], True, read_only=int(shared))
    return make_payloads([draft], route, again=True, labels=lambda: [("model", view)]).payloads[0].blocks[0]


def host_with(monkeypatch, *, total, available):
    monkeypatch.setattr(host_memory, "total", lambda: total)
    monkeypatch.setattr(host_memory, "available", lambda: available)
    monkeypatch.setattr(room, "_PATIENCE", 0)


@pytest.mark.parametrize(
    ("shared", "total", "available", "is_kept"),
    [(True, 12, 6, True), (False, 12, 6, False), (True, 12, 2, False), (True, 7, 6, False)],
    ids=["shared", "not shared", "little is left", "over half"],
)
def test_a_large_segment_evicts_no_other_and_stays_if_it_spares_an_upload(
    gpus, monkeypatch, shared, total, available, is_kept
):
    unit = 1 << 20
    host_with(monkeypatch, total=total * unit, available=available * unit)
    table, model = torch.ones(unit, dtype=torch.uint8).untyped_storage(), gpus.allocate(0, 4 * unit)
    sent = [weakref.ref(send_one(gpus, each, BY_HOST, shared=shared).segment) for each in (table, model)]
    assert [segment() is not None for segment in sent] == [True, is_kept]


def test_gpu_data_needs_room_on_the_host_only_if_it_goes_that_way(gpus, monkeypatch):
    host_with(monkeypatch, total=100 * SIZE, available=SIZE)
    model = gpus.allocate(0, SIZE)
    assert send_one(gpus, model, ONE_WORKER).export
    with pytest.raises(TransferError, match=r"`model` \(16 MiB\).*host memory"):
        send_one(gpus, model, BY_HOST)


@pytest.mark.parametrize("first_route", [Route(True, frozenset(["GPU-0"])), BY_HOST], ids=["call", "job"])
def test_shared_data_that_cannot_be_exported_needs_room_for_one_copy(gpus, monkeypatch, first_route):
    def refuse(*arguments):
        raise devices.DriverError

    route, model, free = Route(True, frozenset(["GPU-0"])), gpus.allocate(0, SIZE), SIZE - 1
    monkeypatch.setattr(devices.memory, "export", refuse)
    monkeypatch.setattr(devices.memory, "free", lambda: free)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64,expandable_segments:True")
    with monkeypatch.context() as patch:
        patch.delattr(devices.memory, "to_host")
        with pytest.raises(TransferError, match=r"(?s)`model`.*PYTORCH_ALLOC_CONF=expandable_segments:True"):
            send_one(gpus, model, route)
    free = SIZE
    assert send_one(gpus, model, first_route).segment
    free = 0  # The worker keeps its copy.
    assert send_one(gpus, model, route).segment
    assert send_one(gpus, model.fill_(3), route).segment
