"""Takes a torch `DataLoader` apart into the indices of its batches and their reading, for a whole loop."""

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any, NoReturn

from nbgpu import _devices as devices
from nbgpu._objects.loaders import LOADERS, BatchReader, Loading
from nbgpu._util.libraries import private

_KNOWN_SAMPLERS = {
    *("SequentialSampler", "RandomSampler", "SubsetRandomSampler"),
    *("WeightedRandomSampler", "DistributedSampler"),
}


@LOADERS.register("torch", "DataLoader")
def _take_apart(loader: Any) -> Loading | None:
    data = sys.modules["torch.utils.data"]
    if isinstance(loader.dataset, data.IterableDataset | data.MapDataPipe) or not _is_read_by_torch(loader):
        return None
    has_own_processes = loader.worker_init_fn or loader.persistent_workers or loader.timeout
    if loader.num_workers and (has_own_processes or not getattr(loader, "in_order", True)):
        return None
    return _Loading(loader)


def _is_read_by_torch(loader: Any) -> bool:
    """Whether no subclass has its own way to iterate. That of `nbgpu.DataLoader` says when it has."""
    for cls in type(loader).__mro__:
        if cls is sys.modules["torch.utils.data"].DataLoader:
            return bool(vars(cls)["__iter__"].__module__ == cls.__module__)  # Or it has been patched.
        if "_is_read_by_torch" in vars(cls):
            if not loader._is_read_by_torch():
                return False
        elif not vars(cls).keys().isdisjoint({"__iter__", "_get_iterator", "_index_sampler"}):
            return False
    return False


class _Loading:
    """The `Loading` of a loader with a map-style data set."""

    telling_words: frozenset[str] = frozenset({"initial_seed", "current_process", "parent_process"})

    def __init__(self, loader: Any) -> None:
        self._loader = copy.copy(loader)
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        self._generator: Any = None  # as it was before the seed of the loader's processes was drawn
        self.reader: BatchReader = _Reader(loader)
        self.processes = loader.num_workers
        self.ahead = loader.num_workers * (loader.prefetch_factor or 0)
        self.has_known_sampler = _is_known(self._sampler)

    def label(self) -> str:
        dataset = self._loader.dataset
        with contextlib.suppress(Exception):  # With a sampler, it need have no length.
            return f"{type(dataset).__name__}({len(dataset):,})"
        return type(dataset).__name__

    def begin(self) -> Iterator[Any]:
        torch = sys.modules["torch"]
        indices: Iterator[Any] = iter(self._sampler)
        generator = self._loader.generator or torch.default_generator
        self._generator = torch.Generator(generator.device)
        self._generator.set_state(generator.get_state())
        torch.empty((), dtype=torch.int64).random_(generator=self._loader.generator)
        if self.processes:  # torch begins twice then.
            indices = iter(self._sampler)
        return indices

    def batches(self, indices: Iterator[Any], first: int) -> Iterator[Any]:
        loader, gate = copy.copy(self._loader), _Gate(indices)
        generator = sys.modules["torch"].Generator(self._generator.device)
        generator.set_state(self._generator.get_state())
        sampler = "sampler" if loader.batch_sampler is None else "batch_sampler"
        vars(loader).update({sampler: gate, "generator": generator})
        batches: Iterator[Any] = iter(loader)
        gate.is_open = True
        if self.processes:  # Each has its own random streams, so each batch must go to the same as ever.
            for _ in range(first % self.processes):
                next(private(batches, "_worker_queue_idx_cycle"))
            for _ in range(self.ahead):
                private(batches, "_try_put_index")()
        return batches


class _Gate(Iterator[Any]):
    """A sampler that seems empty until it is opened, so that a loader's processes start without work."""

    def __init__(self, indices: Iterator[Any]) -> None:
        self._indices, self.is_open = indices, False

    def __next__(self) -> Any:
        if not self.is_open:
            raise StopIteration
        return next(self._indices)


def _is_known(sampler: Any) -> bool:
    cls = type(sampler)
    if not str(cls.__module__).startswith("torch.utils.data."):
        return cls in (list, tuple, range)
    return _is_known(sampler.sampler) if cls.__name__ == "BatchSampler" else cls.__name__ in _KNOWN_SAMPLERS


class _Reader:
    """Makes a loader's batch from its indices, in one of nbgpu's workers."""

    def __init__(self, loader: Any) -> None:
        self.dataset, self.collate_fn = loader.dataset, loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._has_processes, self._pins = bool(loader.num_workers), loader.pin_memory

    def __call__(self, indices: Any) -> Any:
        from torch.utils import data

        with self._as_loaders_process():
            if not self._is_batched:
                samples = self.dataset[indices]
            elif getattr(self.dataset, "__getitems__", None):
                samples = self.dataset.__getitems__(indices)
            else:
                samples = [self.dataset[each] for each in indices]
        if self.collate_fn is data.default_collate:  # In a loader's process it would use shared memory.
            batch = self.collate_fn(samples)
        else:
            with self._as_loaders_process():
                batch = self.collate_fn(samples)
            # What comes from another process is no part of the data set.
            batch = copy.deepcopy(batch) if self._has_processes else batch
        if self._pins and devices.is_available():
            return private(data, "_utils.pin_memory.pin_memory")(batch)
        return batch

    @contextlib.contextmanager
    def _as_loaders_process(self) -> Iterator[None]:
        """A block in which `get_worker_info()` is None only if it would be. It raises if that was used."""
        if not self._has_processes:
            yield
            return
        module, info = private(sys.modules["torch.utils.data"], "_utils.worker"), _UnknownWorker()
        before, module._worker_info = private(module, "_worker_info"), info
        try:
            yield
        finally:
            module._worker_info = before
        if info.was_asked:
            raise LookupError("The data set asks which of the loader's processes reads it.")


class _UnknownWorker:
    """Stands for a `WorkerInfo`, and notes that code has asked for any part of it."""

    was_asked = False

    def __getattr__(self, name: str) -> NoReturn:
        self.was_asked = True
        raise AttributeError(name)
