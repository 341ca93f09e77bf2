"""Seeds CuPy's global generators, without importing CuPy or starting CUDA."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import xxhash

from nbgpu._util.import_hooks import when_imported


class CupyGenerators:
    """CuPy has one generator for each GPU, made at the first draw. Those to come get the last seed too."""

    def __init__(self) -> None:
        self._stream = 0, 0
        self._last_use: object = None
        self._module: Any = None
        when_imported("cupy.random._generator", self._adopt)

    @property
    def is_used(self) -> bool:
        """Whether any code has drawn from them, or seeded them, since `seed`."""
        return self._last_use is not None

    @property
    def position(self) -> object:
        """A value that is equal only for equal states. cuRAND's own state cannot be read."""
        return self._stream, self._last_use

    def seed(self, number: int, index: int) -> None:
        self._stream, self._last_use = (number, index), None
        if self._module is not None:
            self._adopt(self._module)

    def _adopt(self, module: ModuleType) -> None:
        by_gpu = module._random_states
        if not isinstance(by_gpu, _ByGpu):  # also after `cupy.random.reset_states`
            vars(module)["_random_states"] = _ByGpu(by_gpu, self._make, self._note_use)
        for gpu, generator in by_gpu.items():
            generator.seed(self._seed_for(gpu))
        self._module = module

    def _make(self, gpu: int) -> Any:
        return self._module.RandomState(self._seed_for(gpu))

    def _note_use(self) -> None:
        self._last_use = object()

    def _seed_for(self, gpu: int) -> int:
        # CuPy's own kernels seed element i with seed + i, so seeds in a row would give shifted copies.
        return xxhash.xxh3_64_intdigest(f"{self._stream} {gpu}".encode()) >> 1


class _ByGpu(dict[int, Any]):
    """Stands in for the dict in which each function of `cupy.random` looks up its generator."""

    def __init__(self, made: dict[int, Any], make: Callable[[int], Any], on_use: Callable[[], None]) -> None:
        super().__init__(made)
        self._make, self._on_use = make, on_use

    def get(self, gpu: int, default: Any = None, /) -> Any:
        self._on_use()
        return self[gpu] if gpu in self else self.setdefault(gpu, self._make(gpu))
