"""`nbgpu.DataLoader`."""

import collections
import copy
import itertools
import logging
import multiprocessing
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import torch
from torch.utils import data

from nbgpu import _devices as devices
from nbgpu._code.names import closure_of, code_facts
from nbgpu._dataloader.by_value import by_value
from nbgpu._dataloader.gather import Rows, Table, draw_seed
from nbgpu._util import own_attributes
from nbgpu._util.walk import Walk

_Sample = TypeVar("_Sample", covariant=True)
# Enough for any nesting of datasets, and still quick on a list of a million paths.
_MAX_OBJECTS = 20_000
_SAMPLE = 100


class DataLoader(data.DataLoader[_Sample]):
    """torch's `DataLoader`, with its arguments, and the same batches in the same order for the same seed.

    - A `TensorDataset`, or a `Subset` of one, with the default `collate_fn` is read with one gather per
      batch instead of one lookup per row.
    - A dataset that holds CUDA tensors is read in this process, whatever `num_workers` and `pin_memory` say.
    - Datasets defined in a notebook work with every start method.

        loader = nbgpu.DataLoader(TensorDataset(X.cuda(), y.cuda()), batch_size=256, shuffle=True)

    `dataset`, `batch_size`, `shuffle`, `sampler`, `batch_sampler`, `collate_fn`, `drop_last`, `generator`
    and the arguments for worker processes are as in `help(torch.utils.data.DataLoader)`.
    """

    __module__ = "nbgpu"

    _has_drawn_base_seed = False

    def __iter__(self) -> Any:
        table = self._table()
        on_gpu = bool(self.num_workers or self.pin_memory) and holds_gpu_tensors(self.dataset)
        if table is None and not on_gpu:
            return super().__iter__()
        if isinstance(self.dataset, data.IterableDataset):
            return self._torch_iterator(num_workers=0, pin_memory=False, timeout=0, prefetch_factor=None)
        indices: Iterator[Any]
        if table is not None:
            indices = table.batches(self.batch_sampler)
        else:
            indices = iter(self.sampler if self.batch_sampler is None else self.batch_sampler)
        # torch draws its workers' seed here, even with no workers, and the shuffle comes after that.
        if not (self.persistent_workers and self._has_drawn_base_seed):
            draw_seed(self.generator)
            self._has_drawn_base_seed = True
        return _Epoch(self, table, indices, pin=self.pin_memory and not on_gpu and devices.is_available())

    def check_worker_number_rationality(self) -> None:
        """Warn of too many worker processes only if any will start."""
        if self.num_workers and self._table() is None and not holds_gpu_tensors(self.dataset):
            super().check_worker_number_rationality()

    def _is_read_by_torch(self) -> bool:
        """Whether `__iter__` leaves the next epoch to torch. A whole loop asks that."""
        is_forbidden = bool(self.num_workers or self.pin_memory) and holds_gpu_tensors(self.dataset)
        return self._table() is None and not is_forbidden

    def _table(self) -> Table | None:
        is_stacked = self.batch_sampler is not None and self.collate_fn is data.default_collate
        return Table.of(self.dataset) if is_stacked else None

    def _get_iterator(self) -> Any:
        is_pipe = isinstance(self.dataset, data.IterDataPipe | data.MapDataPipe)
        if not self.num_workers or is_pipe or _children_have_main(self.multiprocessing_context):
            return super()._get_iterator()
        # multiprocessing needs this attribute, which IPython's %reset removes.
        vars(sys.modules["__main__"]).setdefault("__spec__", None)
        return self._torch_iterator(
            **by_value(dataset=self.dataset, collate_fn=self.collate_fn, worker_init_fn=self.worker_init_fn)
        )

    def _torch_iterator(self, **changed: object) -> Any:
        changed_loader = copy.copy(self)
        vars(changed_loader).update(changed)
        return data.DataLoader._get_iterator(changed_loader)


def _children_have_main(context: Any) -> bool:
    """Whether a new process has the definitions of this one: by a fork, or by importing the script."""
    method = (context or multiprocessing).get_start_method(allow_none=True)
    main = sys.modules["__main__"]
    is_script = hasattr(main, "__file__") and not hasattr(main, "get_ipython")
    return is_script or (method or multiprocessing.get_all_start_methods()[0]) == "fork"


class _Epoch:
    """The iterator over one epoch that is read in this process. `indices` has an entry for each batch."""

    def __init__(
        self, loader: DataLoader[Any], table: Table | None, indices: Iterator[Any], pin: bool
    ) -> None:
        self._loader, self._table, self._indices, self._pin = loader, table, indices, pin
        # With workers torch reads its sampler ahead, which decides the order of draws in `zip(one, other)`.
        ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self._waiting = collections.deque(itertools.islice(indices, ahead))

    def __iter__(self) -> "_Epoch":
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        self._waiting.extend(itertools.islice(self._indices, 1))
        if not self._waiting:
            raise StopIteration
        index = self._waiting.popleft()
        batch = self._table.gather(index) if self._table and type(index) is Rows else self._fetch(index)
        return [tensor.pin_memory() for tensor in batch] if self._pin else batch

    def _fetch(self, index: Any) -> Any:
        """Make a batch as torch does, by looking up its samples and collating them."""
        dataset: Any = self._loader.dataset
        if self._loader.batch_sampler is None:
            return self._loader.collate_fn(dataset[index])
        if getattr(dataset, "__getitems__", None):
            return self._loader.collate_fn(dataset.__getitems__(index))
        return self._loader.collate_fn([dataset[each] for each in index])


def holds_gpu_tensors(dataset: object) -> bool:
    """Whether a dataset holds a GPU's tensor: in its attributes, or in notebook globals that it reads.

    Of a long list or dict it looks only at a sample.
    """
    walk = Walk([dataset], _parts, most=_MAX_OBJECTS)
    return any(isinstance(value, torch.Tensor) and not value.is_cpu for value in walk)


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, torch.Tensor | str | int | float | ModuleType | logging.Logger):
        return ()
    if isinstance(value, list | tuple):
        return [*value[:_SAMPLE], *value[-1:]]
    if isinstance(value, dict):
        return list(itertools.islice(value.values(), _SAMPLE))
    if isinstance(value, FunctionType):
        reads = code_facts(value.__code__).reads if value.__module__ == "__main__" else ()
        return [*map(value.__globals__.get, reads), *dict(closure_of(value)).values()]
    if isinstance(value, type):
        return [part for cls in value.__mro__ if cls.__module__ == "__main__" for part in vars(cls).values()]
    return [type(value), *own_attributes(value).values()]
