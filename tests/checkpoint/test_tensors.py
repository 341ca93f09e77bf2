import pickle
import warnings

import numpy as np
import pytest
import torch

from nbgpu._transfer.result_placement import ResultPlacement
from nbgpu._util.errors import Warning

QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)} - QUANTIZED, key=str)


@pytest.fixture(autouse=True)
def without_notices_of_beta_features():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(experimental|beta|prototype|deprecated|invariant)")
        yield


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_keeps_its_bits(through_disk, dtype):
    bits = torch.randint(2 if dtype == torch.bool else 256, (4, 32), dtype=torch.uint8)
    whole, row = through_disk((bits.view(dtype), bits.view(dtype)[1]))
    assert whole.dtype == row.dtype == dtype
    assert torch.equal(whole.view(torch.uint8), bits) and torch.equal(row.view(torch.uint8), bits[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.tensor(3),
        lambda: torch.zeros(0, 3),
        lambda: torch.rand(2, 3).T,
        lambda: torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        lambda: torch.rand(1).expand(3, 3),
        lambda: torch.rand(3, dtype=torch.complex64).conj(),
        lambda: torch.eye(3).to_sparse(),
        lambda: torch.eye(3).to_sparse_csr(),
        lambda: torch.rand(3, requires_grad=True) * 2,
        lambda: torch.nn.Parameter(torch.rand(3)),
        lambda: torch.nn.Parameter(torch.rand(3), requires_grad=False),
        lambda: torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint8),
    ],
)
def test_a_tensor_keeps_its_form(through_disk, make):
    tensor = make()
    loaded = through_disk(tensor)
    torch.testing.assert_close(loaded, tensor, rtol=0, atol=0, check_stride=True)
    assert (type(loaded), loaded.requires_grad, loaded.is_leaf) == (type(tensor), tensor.requires_grad, True)


def test_gradients_are_kept(through_disk):
    leaf, parameter = torch.ones(2, requires_grad=True), torch.nn.Parameter(torch.full([2], 3.0))
    (leaf * parameter).sum().backward()
    assert [each.grad.tolist() for each in through_disk([leaf, parameter])] == [[3, 3], [1, 1]]


def test_a_subclass_keeps_its_class_and_attributes(through_disk, session):
    session.run("import torch\nclass Image(torch.Tensor): pass")
    image = torch.ones(2).as_subclass(session.names["Image"]).requires_grad_()
    image.label = "cat"
    loaded = through_disk(image)
    assert (type(loaded), loaded.label, loaded.tolist()) == (type(image), "cat", [1, 1])
    assert loaded.requires_grad and loaded.is_leaf


def test_a_small_view_is_saved_without_its_parent(through_disk, folder):
    parent = torch.rand(1000, 1000)
    column, parameter, array = through_disk(
        (parent[:, 5], torch.nn.Parameter(parent[7]), parent.numpy()[:, 5])
    )
    assert torch.equal(column, parent[:, 5]) and torch.equal(parameter, parent[7])
    assert np.array_equal(array, column.numpy()) and array.flags.writeable
    assert next(folder.glob("*/key.pkl")).stat().st_size < 20_000


def test_tied_weights_stay_tied(through_disk):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    loaded, state = through_disk((model, model.state_dict()))
    assert loaded[1].weight is loaded[0].weight
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr() != state["0.bias"].data_ptr()
    assert torch.equal(loaded(torch.ones(2)), model(torch.ones(2)))


@pytest.fixture
def saved_from_a_gpu(open_checkpoint, monkeypatch):
    """A checkpoint whose tensor is marked as torch marks one on a GPU."""
    checkpoint = open_checkpoint()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        checkpoint.save("key", (torch.arange(3), torch.device("cuda:3")))
    return checkpoint


def test_cuda_results_open_on_the_host(saved_from_a_gpu, folder):
    content = next(folder.glob("*/key.pkl")).read_bytes()
    assert b"cuda:3" in content
    tensor, device = saved_from_a_gpu.load(["key"], device=None)[0]
    assert (tensor.tolist(), tensor.device.type, device.type) == ([0, 1, 2], "cpu", "cpu")
    assert pickle.loads(content)[0].device.type == "cpu"


def test_results_that_do_not_fit_on_the_gpu_do_not_run_again(saved_from_a_gpu, monkeypatch):
    def full(storage, device):
        raise torch.cuda.OutOfMemoryError

    monkeypatch.setattr(torch.UntypedStorage, "to", full)
    with pytest.warns(Warning, match="do not fit on GPU 0"):
        assert saved_from_a_gpu.load(["key"], device=0)[0][0].tolist() == [0, 1, 2]


def test_results_that_are_refused_room_go_to_the_host(saved_from_a_gpu):
    asked = []
    [(tensor, device)] = saved_from_a_gpu.load(["key"], device=0, has_room=asked.append).values()
    assert (asked, tensor.tolist(), device.type) == ([24], [0, 1, 2], "cpu")


def test_saved_results_count_against_a_calls_share_of_the_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (400, 400))
    for name in "memory_reserved", "memory_allocated":
        monkeypatch.setattr(torch.cuda, name, lambda gpu: 0)
    landing = ResultPlacement(0, None)
    assert landing.claim(60)
    landing.earlier = {3: torch.ones(2)}
    assert not landing.claim(60)
    assert (landing.overflowed, landing.moved) == (True, {})  # that one is on the host already
    assert ResultPlacement(0, "cuda").claim(1000)


@pytest.mark.gpu
@pytest.mark.parametrize(("device", "kind"), [(0, "cuda"), (None, "cpu")])
def test_only_cuda_tensors_land_on_the_gpu(through_disk, device, kind):
    on_gpu = torch.eye(3).cuda()
    tensors = [on_gpu[1], on_gpu.to_sparse(), on_gpu.to(torch.float8_e4m3fn), torch.nn.Parameter(on_gpu)]
    on_host, *loaded = through_disk([torch.ones(1), *tensors], device)
    assert on_host.device.type == "cpu"
    for new, old in zip(loaded, tensors, strict=True):
        assert new.device.type == kind
        assert new.to_dense().float().tolist() == old.to_dense().float().tolist()
