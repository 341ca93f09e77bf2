import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.local
def test_a_block_that_was_only_exported_can_go_through_the_workers_host(notebook):
    notebook.run("""
import pickle, torch
from nbgpu._devices import memory
from nbgpu._transfer.memory.buffers import BufferCache
from nbgpu._transfer.memory.gpu_map import GpuMap
from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.memory.routing import make_payloads
from nbgpu._transfer.pickling.serializer import Serializer
x = torch.arange(5_000_000, dtype=torch.int32, device="cuda")
serializer = Serializer(Route(True, frozenset([memory.uuid(0)])))
serializer.dump(x)
(payload,), lent = make_payloads([serializer.draft()], serializer.route, again=False)
def fetch(block):
    with memory.on(0):
        return BufferCache(GpuMap(0))._download(pickle.loads(block)).data
(data,) = nbgpu.map(fetch, [pickle.dumps(payload.blocks[0])])
""")
    assert notebook.value("payload.blocks[0].segment, data == x.cpu().numpy().tobytes()") == (None, True)
