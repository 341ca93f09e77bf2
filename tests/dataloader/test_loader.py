"""The reference for every batch is torch's own loader, on the same data on the host."""

import multiprocessing
import os
import pickle

import numpy as np
import pytest
import torch
from torch.utils import data

from nbgpu import DataLoader

pytestmark = [
    pytest.mark.filterwarnings("ignore:This process .* is multi-threaded"),
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
]
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
# A tensor on "meta" is as far out of a loader process's reach as one on a GPU.
other_devices = pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])


def table(device="cpu", kind=data.TensorDataset):
    return kind(torch.arange(23 * 6.0, device=device).reshape(23, 2, 3), torch.arange(23, device=device))


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return {"x": x * 2, "y": y}


class Reversed(data.RandomSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


def seeded():
    return torch.Generator().manual_seed(5)


DATASETS = {
    "table": table,
    "subset": lambda device: data.Subset(table(device), [5, -1, 3, 3, 9, 20, 0]),
    "split": lambda device: data.random_split(table(device), [15, 8], seeded())[0],
    "nested": lambda device: data.Subset(data.Subset(table(device), range(20, 2, -1)), np.arange(3, 14)),
    "tensor indices": lambda device: data.Subset(table(device), torch.arange(9, device=device) * 2),
    "two devices": lambda device: data.TensorDataset(torch.arange(9, device=device), torch.arange(9) > 4),
    "rare dtype": lambda device: data.TensorDataset(torch.arange(9, device=device).to(torch.uint16)),
    "subclass": lambda device: table(device, Doubled),
    "subset of subclass": lambda device: data.Subset(table(device, Doubled), [4, 2, 7, 1, 0]),
    "concatenated": lambda device: table(device) + table(device),
}
OPTIONS = {
    "defaults": lambda d: {},
    "in order": lambda d: {"batch_size": 4},
    "shuffled": lambda d: {"batch_size": 4, "shuffle": True},
    "drop_last": lambda d: {"batch_size": 4, "shuffle": True, "drop_last": True},
    "one short batch": lambda d: {"batch_size": 100, "shuffle": True},
    "generator": lambda d: {"batch_size": 4, "shuffle": True, "generator": seeded()},
    "global generator": lambda d: {"batch_size": 4, "shuffle": True, "generator": torch.default_generator},
    "even batches": lambda d: {"batch_size": 1, "shuffle": True, "generator": torch.default_generator},
    "replacement": lambda d: {"batch_size": 4, "sampler": data.RandomSampler(d, True, 70)},
    "fewer samples": lambda d: {"batch_size": 2, "sampler": data.RandomSampler(d, num_samples=3)},
    "weighted": lambda d: {"batch_size": 4, "sampler": data.WeightedRandomSampler([1, 2, 3], 9)},
    "distributed": lambda d: {"batch_size": 2, "sampler": data.DistributedSampler(d, 2, 1)},
    "own sampler": lambda d: {"batch_size": 4, "sampler": Reversed(d)},
    "batch_sampler": lambda d: {"batch_sampler": [[0, -1], torch.tensor([2]), (3, 1, 1)]},
    "unbatched": lambda d: {"batch_size": None, "shuffle": True},
    "collate_fn": lambda d: {"batch_size": 4, "shuffle": True, "collate_fn": tuple},
}


def plain(batch):
    if isinstance(batch, torch.Tensor):
        return batch.dtype, batch.shape, batch.is_contiguous(), batch.tolist()
    if isinstance(batch, dict):
        return {name: plain(part) for name, part in batch.items()}
    return type(batch), [plain(part) for part in batch]


def training(loader):
    """All that two epochs see, with a draw in each step, as dropout makes."""
    torch.manual_seed(0)
    epochs = [[(plain(batch), torch.rand(1).item()) for batch in loader] for _ in range(2)]
    return epochs, len(loader), torch.rand(1).item()


@devices
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_the_batches_are_torchs(dataset, options, device):
    ours, theirs = dataset(device), dataset("cpu")
    expected = training(data.DataLoader(theirs, **options(theirs)))
    assert training(DataLoader(ours, **options(ours))) == expected


@devices
@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("options", ["drop_last", "global generator", "weighted"])
@pytest.mark.parametrize("dataset", ["table", "split", "subclass"])
def test_the_batches_are_those_of_torchs_workers(dataset, options, persistent, device):
    def trained(kind, device):
        made = DATASETS[dataset](device)
        return training(kind(made, num_workers=2, persistent_workers=persistent, **OPTIONS[options](made)))

    assert trained(DataLoader, device) == trained(data.DataLoader, "cpu")


@pytest.mark.parametrize("workers", [0, 2])
def test_two_loaders_side_by_side_shuffle_as_torchs_do(workers):
    def zipped(kind):
        torch.manual_seed(0)
        return plain(list(zip(*(kind(table(), 4, True, num_workers=workers) for _ in "ab"), strict=True)))

    assert zipped(DataLoader) == zipped(data.DataLoader)


@devices
@pytest.mark.parametrize("options", ["shuffled", "weighted"])
def test_a_table_is_not_read_row_by_row(device, options, monkeypatch):
    monkeypatch.setattr(data.TensorDataset, "__getitem__", None)
    dataset = DATASETS["split"](device)
    batches = iter(DataLoader(dataset, **OPTIONS[options](dataset)))
    x, y = next(batches)
    assert (x.shape, x.device.type, y.device.type) == ((4, 2, 3), device, device)
    assert len(batches) == 1 + len(list(batches))


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.complex64])
def test_batches_of_wide_rows_are_torchs(dtype):
    images = torch.randn(10, 3, 64, 64).relu().to(dtype)
    dataset = data.TensorDataset(images, images.transpose(2, 3), images[:, 1:], images.conj())

    def epoch(kind):
        return list(kind(dataset, 4, shuffle=True, generator=seeded()))

    torch.testing.assert_close(epoch(DataLoader), epoch(data.DataLoader), rtol=0, atol=0, check_stride=True)
    assert images.untyped_storage().resizable()


def test_a_batch_is_a_copy_through_which_gradients_flow():
    weights = torch.nn.Parameter(torch.ones(4))
    [batch] = next(iter(DataLoader(data.TensorDataset(weights), batch_size=3)))
    batch.mul_(2).sum().backward()
    assert (weights.tolist(), weights.grad.tolist()) == ([1, 1, 1, 1], [2, 2, 2, 0])


@devices
@pytest.mark.parametrize("index", [23, -24])
def test_an_index_out_of_range_is_an_index_error_in_its_own_batch(device, index):
    for loader in (
        DataLoader(table(device), sampler=[1, index], num_workers=2),
        DataLoader(data.Subset(table(device), [1, index])),
    ):
        batches = iter(loader)
        assert next(batches)[1].tolist() == [1]
        with pytest.raises(IndexError):
            next(batches)


def test_an_empty_table_has_no_batches():
    assert list(DataLoader(data.TensorDataset(torch.zeros(0, 3)), batch_size=2)) == []
    assert list(DataLoader(data.Subset(table(), []), batch_size=2)) == []


class Where(data.Dataset):
    def __init__(self, device):
        self.parts = {"train": [torch.zeros(1, device=device)]}

    def __len__(self):
        return 3

    def __getitem__(self, index):
        return os.getpid()


class Stream(data.IterableDataset):
    __init__ = Where.__init__

    def __iter__(self):
        return iter([os.getpid()] * 3)


@other_devices
@pytest.mark.parametrize("kind", [Where, Stream, lambda device: data.Subset(Where(device), [0, 1, 2])])
def test_a_dataset_on_a_gpu_is_read_in_this_process(kind, device):
    loader = DataLoader(kind(device), batch_size=2, num_workers=64, pin_memory=True, timeout=5)
    assert torch.cat(list(loader)).tolist() == [os.getpid()] * 3
    assert loader.num_workers == 64


def test_a_dataset_on_the_host_is_read_by_torchs_workers():
    assert os.getpid() not in torch.cat(list(DataLoader(Where("cpu"), num_workers=1))).tolist()


@pytest.mark.gpu
def test_only_batches_on_the_host_are_pinned():
    assert next(iter(DataLoader(table("cpu"), pin_memory=True)))[0].is_pinned()
    assert next(iter(DataLoader(table("cuda"), pin_memory=True)))[0].is_cuda


def test_it_is_torchs_loader_under_a_public_name():
    loader = DataLoader(table(), batch_size=4, shuffle=True)
    assert isinstance(loader, data.DataLoader)
    assert training(pickle.loads(pickle.dumps(loader))) == training(loader)
    assert b"nbgpu._" not in pickle.dumps(loader)


SQUARES = """
import collections, torch
Sample = collections.namedtuple("Sample", "square offset")
OFFSET = 0

class Squares(torch.utils.data.Dataset):
    def __init__(self):
        self.values, self.visits = torch.arange(4), torch.zeros(4).share_memory_()
    def __len__(self):
        return 4
    def __getitem__(self, i):
        self.visits[i] += 1
        return Sample(self.values[i].item() ** 2, OFFSET)

def start(worker):
    global OFFSET
    OFFSET = 7

def read(method):
    squares = Squares()
    loader = nbgpu.DataLoader(
        squares, 2, num_workers=1, multiprocessing_context=method, persistent_workers=True,
        worker_init_fn=start, collate_fn=lambda samples: samples[::-1],
    )
    samples = [sample for epoch in range(2) for batch in loader for sample in batch]
    return [tuple(sample) for sample in samples if type(sample) is Sample], squares.visits.tolist()
"""
READ = ([(1, 7), (0, 7), (9, 7), (4, 7)] * 2, [2] * 4)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_notebooks_dataset_works_with_every_start_method(notebook, method):
    notebook.run(SQUARES)
    assert notebook.value(f"read({method!r})") == READ


@pytest.mark.parametrize("method", [None, "spawn"])
def test_a_notebooks_dataset_works_inside_an_item(notebook, method):
    notebook.run(SQUARES)
    assert notebook.value(f"nbgpu.map(read, [{method!r}])[0]") == READ


@other_devices
def test_a_dataset_that_reads_a_global_on_a_gpu_is_read_in_the_notebook(notebook, device):
    notebook.run(f"""
import torch
X = torch.zeros(2, device={device!r})
class Rows:
    def __len__(self): return 2
    def __getitem__(self, i): return X[i], os.getpid()
""")
    assert notebook.value(
        "[p.item() == os.getpid() for _, p in nbgpu.DataLoader(Rows(), num_workers=1)]"
    ) == [
        True,
        True,
    ]
