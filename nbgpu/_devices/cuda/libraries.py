"""CUDA as torch and CuPy present it: devices, allocations, generators and errors."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int, c_uint
from typing import Any

from nbgpu._devices.cuda import driver, memory, through_torch
from nbgpu._devices.cuda.through_torch import started as started

GPU_TYPE = "cuda"  # of a `torch.device`
_KERNEL_FAULTS = range(700, 720)  # the driver's codes; any call may give one after a context has broken
_OUT_OF_MEMORY = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "MemoryAllocation",
)


def is_available() -> bool:
    return bool(sys.modules["torch"].cuda.is_available())


def current_gpu() -> int:
    """The index of torch's current GPU. Unlike `torch.cuda.current_device`, this does not start CUDA."""
    return int(cuda.current_device()) if (cuda := started()) else 0


def has_started() -> bool:
    """Whether anything has started CUDA in this process, so that a fork of it could not use a GPU."""
    return bool(started()) or driver.devices_in_use() is not None


def has_context(index: int) -> bool:
    """Whether this process has started CUDA on that GPU. Asking starts nothing."""
    if (library := driver.library()) is None:
        return bool(started() and sys.modules["torch"]._C._cuda_hasPrimaryContext(index))
    active = c_int()
    code = library.cuDevicePrimaryCtxGetState(index, byref(c_uint()), byref(active))
    return bool(active.value) or code in _KERNEL_FAULTS


def is_settled_on(index: int) -> bool:
    """Whether this process has chosen or used its current GPU, which has that index."""
    if "cupy" in sys.modules:  # It computes only with the arrays that are on the current GPU.
        return True
    return index != 0 or has_context(index)


def numbers_mean_gpus() -> bool:
    """Whether torch takes a bare number for one of these GPUs, and not for another maker's device."""
    return sys.modules["torch"]._C._get_accelerator().type in ("cpu", GPU_TYPE)


def select(index: int) -> None:
    sys.modules["torch"].cuda.set_device(index)


@contextlib.contextmanager
def keeping_current_gpu() -> Iterator[None]:
    """Undo a `torch.cuda.set_device` of the block. Unlike `torch.cuda.device`, this does not start CUDA."""
    before = current_gpu()
    try:
        yield
    finally:
        with contextlib.suppress(RuntimeError):  # A broken context is reported by `pending_error`.
            if current_gpu() != before:
                select(before)


def torch_device(index: int | None) -> Any:
    """That GPU, or for None the CPU."""
    import torch

    return torch.device("cpu") if index is None else torch.device(GPU_TYPE, index)


def allocate(index: int | None, size: int) -> Any:
    """An untyped torch storage of `size` bytes on that GPU, or for None on the host."""
    import torch

    return torch.empty(size, dtype=torch.uint8, device=torch_device(index)).untyped_storage()


def borrow(index: int, address: int, size: int, owner: object) -> Any:
    """An untyped torch storage over GPU memory that lasts as long as `owner`, which it keeps alive."""
    return through_torch.view(index, address, size, owner).untyped_storage()


def generators() -> list[Any]:
    """torch's default GPU generators, if it has started CUDA."""
    return list(cuda.default_generators) if (cuda := started()) else []


def free_memory(index: int) -> int:
    """The bytes that torch can still allocate on that GPU, those in its own cache included."""
    import torch

    cached = torch.cuda.memory_reserved(index) - torch.cuda.memory_allocated(index)
    return torch.cuda.mem_get_info(index)[0] + cached


def seed(number: int) -> None:
    """Seed torch's GPU generators, now or as CUDA starts. `manual_seed_all` is much slower."""
    cuda = sys.modules["torch"].cuda
    if cuda.is_initialized():
        _seed_now(cuda, number)
    elif tracker := getattr(cuda, "_lazy_seed_tracker", None):
        tracker.queue_seed_all(functools.partial(_seed_now, cuda, number), [])
    else:
        cuda.manual_seed_all(number)


def _seed_now(cuda: Any, number: int) -> None:
    for generator in cuda.default_generators:
        generator.manual_seed(number)


def pending_error(others: Sequence[int] = ()) -> Exception | None:
    """Wait for the kernels on this thread's GPU and on `others`, and give the error of one that failed."""
    text = memory.fault()
    for index in others:
        text = text or _fault_on(index)
    if text is None:
        return None
    try:
        if cuda := started():
            cuda.synchronize()
    except Exception as error:
        return error.with_traceback(None)
    return RuntimeError(f"CUDA error: {text}")


def _fault_on(index: int) -> str | None:
    try:
        if has_context(index):
            with memory.on(index):
                memory.synchronize()
    except (memory.DriverError, RuntimeError) as error:  # the driver's, or torch's
        return str(error).split(": ", 1)[-1]
    return None


def is_out_of_memory(error: BaseException) -> bool:
    return type(error).__name__ == "OutOfMemoryError" or any(sign in _text(error) for sign in _OUT_OF_MEMORY)


def explain(error: BaseException) -> str | None:
    """What a CUDA error means in a worker, where that differs from the notebook."""
    text = _text(error)
    if "invalid device ordinal" in text or "Invalid device id" in text:
        return (
            'A worker sees only its own GPUs, of which the first is "cuda:0". Use nbgpu.device() or "cuda" '
            "in place of a number. To give each worker several GPUs, use %gpu_pool --gpus-per-worker K."
        )
    if "device-side assert" in text or "illegal memory access" in text:
        return "This has broken the worker's CUDA context, so the worker was replaced."
    return None


def _text(error: BaseException) -> str:
    args = vars(BaseException)["args"].__get__(error)  # a subclass may have put anything under that name
    return args[0] if args and isinstance(args[0], str) else ""
