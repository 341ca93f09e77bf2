"""Any array, tensor or set of views comes out of a payload as it went in."""

import warnings

import numpy
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nbgpu._transfer.pickling.deserializer import unpack
from nbgpu._transfer.pickling.serializer import pack

quick = settings(
    max_examples=150, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)
QUANTIZED = [each for each in DTYPES if "qint" in str(each) or "quint" in str(each)]
UNQUANTIZED = [each for each in DTYPES if each not in QUANTIZED]
INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
SHAPES = arrays.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5)


def there_and_back(value):
    return unpack(pack(value))


def bits(tensor):
    if tensor.dtype is torch.complex128:
        tensor = torch.view_as_real(tensor)
    return tensor.view(INTEGERS[tensor.element_size()]).tolist()


@st.composite
def views(draw, base):
    """A view of an array or a tensor, by slicing and transposing."""
    steps = [1, 1, 2, 5] + [-1, -3] * isinstance(base, numpy.ndarray)
    for _ in range(draw(st.integers(0, 2))):
        starts = [draw(st.integers(0, max(size - 1, 0))) for size in base.shape]
        stops = [draw(st.sampled_from([None, start + 1])) for start in starts]
        cuts = [slice(*ends, draw(st.sampled_from(steps))) for ends in zip(starts, stops, strict=True)]
        base, order = base[(*cuts, ...)], draw(st.permutations(range(base.ndim)))
        base = base.transpose(order) if isinstance(base, numpy.ndarray) else base.permute(order)
    return base


@quick
@given(st.data(), st.sampled_from(UNQUANTIZED), SHAPES)
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_tensor_keeps_its_bits(data, dtype, shape):
    noise = numpy.random.default_rng(0).integers(0, 256, (numpy.prod(shape, dtype=int) + 1) * dtype.itemsize)
    whole = torch.tensor(noise, dtype=torch.uint8).view(dtype)[1:].reshape(shape)
    tensor = data.draw(views(whole))
    copy = there_and_back(tensor)
    assert (type(copy), copy.dtype, copy.shape) == (torch.Tensor, dtype, tensor.shape)
    assert bits(copy) == bits(tensor)
    assert copy.is_contiguous() or not tensor.is_contiguous()


@quick
@given(st.data(), arrays.arrays(arrays.scalar_dtypes() | arrays.nested_dtypes(max_leaves=3), SHAPES))
def test_an_array_keeps_its_bytes(data, whole):
    array = data.draw(views(whole))
    copy = there_and_back(array)
    assert (type(copy), copy.dtype, copy.shape) == (numpy.ndarray, array.dtype, array.shape)
    assert copy.tobytes() == array.tobytes()
    assert copy.flags.writeable and not numpy.shares_memory(copy, array)
    assert copy.flags.f_contiguous or not array.flags.f_contiguous


@quick
@given(st.data(), arrays.array_shapes(max_dims=3, max_side=8), st.integers(2, 4))
def test_a_write_to_one_view_shows_in_the_others_as_before(data, shape, count):
    whole = numpy.arange(numpy.prod(shape) * 2, dtype="int32").reshape(*shape[:-1], -1)
    bases = [whole, torch.from_numpy(whole), whole.view("uint8"), torch.from_numpy(whole.view("int64"))]
    originals = [data.draw(views(data.draw(st.sampled_from(bases)))) for _ in range(count)]
    copies = there_and_back(originals)
    for position in range(count):
        for each in (originals, copies):
            each[position][...] = 100 + position
        assert [view.tolist() for view in copies] == [view.tolist() for view in originals]


@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32], ids=str)
def test_a_quantized_tensor(dtype):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch deprecates them
        tensor = torch.quantize_per_tensor(torch.arange(6.0), 0.5, 3, dtype)[2:]
        copy = there_and_back(tensor)
    assert (copy.dtype, copy.q_scale(), copy.dequantize().tolist()) == (dtype, 0.5, [2, 3, 4, 5])


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_keeps_its_layout(layout):
    blocks = (2, 2) if layout[0] == "b" else None
    tensor = torch.eye(4).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks)
    copy = there_and_back(tensor.requires_grad_())
    assert (copy.layout, copy.requires_grad) == (tensor.layout, True)
    assert copy.detach().to_dense().equal(torch.eye(4))


@pytest.mark.filterwarnings("ignore:Sparse")
def test_an_uncoalesced_tensor_still_adds_up():
    copy = there_and_back(torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (2,), check_invariants=True))
    assert not copy.is_coalesced() and copy.coalesce().values().tolist() == [5]


def test_lazy_and_expanded_views_keep_their_values():
    z = torch.tensor([1 + 2j, 3 - 4j])
    tensors = [z.conj(), z.conj().imag, z.real, z.expand(1000, 2), torch.arange(9).unfold(0, 3, 1)]
    assert all(copy.equal(tensor) for copy, tensor in zip(there_and_back(tensors), tensors, strict=True))
    assert sum(block.size for block in pack(z.expand(1000, 2)).blocks) == z.nbytes


def test_a_result_whose_elements_overlap_stays_read_only():
    row = numpy.arange(5)
    windows = [numpy.broadcast_to(row, (2, 5)), numpy.lib.stride_tricks.sliding_window_view(row, 2)]
    assert [(a.flags.writeable, a.tolist()) for a in there_and_back(windows)] == [
        (False, a.tolist()) for a in windows
    ]


@pytest.mark.parametrize("zeros", [numpy.zeros, torch.zeros])
def test_a_small_view_goes_without_its_parent(zeros):
    parent = zeros((500, 500))
    for parts in ([parent[:, 3]], [parent[7]], [parent[:, 1], parent[:, 2]], [parent[::50, ::50]]):
        assert sum(block.size for block in pack(parts).blocks) == sum(part.nbytes for part in parts)
