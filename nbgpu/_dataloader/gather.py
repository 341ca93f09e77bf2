"""Take a batch out of a `TensorDataset` with one gather per tensor, in the order of torch's samplers."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, Subset, TensorDataset

from nbgpu._devices import GPU_TYPE

Indices = NDArray[np.int64]

# `index_select` takes these on every device.
_DTYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
}
# torch shares a gather of this size among threads, and on a busy machine each batch then waits for a core.
_ONE_THREAD_BYTES = range(32 << 10, 4 << 20)


class Rows(NamedTuple):
    """The rows of one batch, on the device of each tensor."""

    by_device: dict[torch.device, torch.Tensor]


class Table:
    """The tensors behind a dataset. `rows` are those that it shows, or None for all."""

    def __init__(self, tensors: tuple[torch.Tensor, ...], rows: Indices | None) -> None:
        self._columns = [(tensor, tensor.device) for tensor in tensors]
        self._devices = {tensor.device for tensor in tensors}
        self._rows = rows
        self._length = min(map(len, tensors)) if rows is None else len(rows)

    @staticmethod
    def of(dataset: Any) -> "Table | None":
        """A dataset's table, or None where a gather might differ from `__getitem__` and `default_collate`."""
        if type(dataset) is TensorDataset:
            is_plain = len(dataset.tensors) > 0 and all(map(_is_plain, dataset.tensors))
            return Table(dataset.tensors, None) if is_plain else None
        if type(dataset) is Subset and (table := Table.of(dataset.dataset)) is not None:
            rows = table._checked(dataset.indices)
            tensors = tuple(tensor for tensor, _ in table._columns)
            return None if rows is None else Table(tensors, table._tensor_rows(rows))
        return None

    def batches(self, batch_sampler: Any) -> Iterator[Any]:
        """`Rows` for each batch, or the sampler's own indices where they are not plain and in range."""
        if type(batch_sampler) is BatchSampler and self._reads_each_row_once(batch_sampler.sampler):
            return self._whole_epoch(batch_sampler.sampler, batch_sampler.batch_size, batch_sampler.drop_last)
        return map(self._one_batch, batch_sampler)

    def gather(self, rows: Rows) -> list[torch.Tensor]:
        return [_select(tensor, rows.by_device[device]) for tensor, device in self._columns]

    def _reads_each_row_once(self, sampler: Any) -> bool:
        is_shuffle = type(sampler) is RandomSampler and not sampler.replacement
        is_known = is_shuffle or type(sampler) is SequentialSampler
        return is_known and len(sampler) == len(sampler.data_source) == self._length > 0

    def _whole_epoch(self, sampler: Any, size: int, drop_last: bool) -> Iterator[Rows]:
        """Yield an epoch's batches, from one order that is copied to each device once.

        It draws what `RandomSampler` draws, at the same moments.
        """
        count, is_shuffle = self._length, type(sampler) is RandomSampler
        if not is_shuffle:
            order = np.arange(count, dtype=np.int64)
        elif sampler.generator is None:
            order = _permutation(count, torch.Generator().manual_seed(draw_seed(None)))
        else:
            order = _permutation(count, sampler.generator)
        placed = self._on_devices(order).by_device
        # One split is quicker than a slice for each batch.
        parts = zip(*(torch.split(rows, size) for rows in placed.values()), strict=True)
        batches = (Rows(dict(zip(placed, part, strict=True))) for part in parts)
        yield from itertools.islice(batches, count // size)
        if is_shuffle and sampler.generator is not None:
            _permutation(count, sampler.generator)  # unused by torch too, but it decides the next epoch
        if not drop_last:
            yield from batches

    def _one_batch(self, indices: Any) -> Any:
        rows = self._checked(indices)
        return indices if rows is None else self._on_devices(rows)

    def _checked(self, indices: Any) -> Indices | None:
        """The indices as an array, or None unless all are in range: one outside would break a GPU context."""
        try:
            rows = np.asarray(indices.cpu() if isinstance(indices, torch.Tensor) else indices)
        except (TypeError, ValueError, RuntimeError):
            return None
        if rows.ndim != 1 or rows.dtype.kind not in "iu" or not rows.size:
            return None
        if rows.min() < -self._length or rows.max() >= self._length:
            return None
        return rows.astype(np.int64) % self._length

    def _tensor_rows(self, rows: Indices) -> Indices:
        """Turn indices of the dataset into rows of its tensors. They differ for a `Subset`."""
        return rows if self._rows is None else self._rows[rows]

    def _on_devices(self, rows: Indices) -> Rows:
        on_host = torch.from_numpy(self._tensor_rows(rows))
        # A blocking copy would wait for the training step that is still running on the GPU.
        return Rows(
            {device: on_host.to(device, non_blocking=device.type == GPU_TYPE) for device in self._devices}
        )


def draw_seed(generator: torch.Generator | None) -> int:
    """Draw from the generator as torch's loader and sampler do."""
    device = "cpu" if generator is None else generator.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=generator))


def _select(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Those rows of a tensor. NumPy takes them at the sizes for which torch's threads would be slower."""
    if tensor.is_cpu and tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_complex()):
        width = tensor.nbytes // len(tensor)
        if width * len(rows) in _ONE_THREAD_BYTES:
            # Unlike `numpy()`, DLPack leaves the user's tensor resizable.
            source = np.from_dlpack(tensor.view(-1).view(torch.uint8)).reshape(-1, width)
            taken = torch.from_numpy(source.take(rows.numpy(), axis=0))
            return taken.view(tensor.dtype).view(len(rows), *tensor.shape[1:])
    return tensor.index_select(0, rows)


def _permutation(count: int, generator: torch.Generator) -> Indices:
    return torch.randperm(count, generator=generator, device=generator.device).cpu().numpy()


def _is_plain(tensor: Any) -> bool:
    """Whether it is an ordinary dense tensor, of a dtype that `index_select` takes on every device."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.dtype in _DTYPES
