"""Explains the failures that come from running in a worker, and not from the item's own code."""

import os
import sys
from collections.abc import Iterable

from nbgpu._engine.crew import last_output, start_failure
from nbgpu._engine.process import Process
from nbgpu._engine.site import Site
from nbgpu._errors import ItemTimeout, WorkerDied
from nbgpu._workers import gpus
from nbgpu._workers.interface import Exit


def is_out_of_gpu_memory(error: BaseException) -> bool:
    signs = (
        "CUDA out of memory",
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "MemoryAllocation",
    )
    return type(error).__name__ == "OutOfMemoryError" or any(sign in _text(error) for sign in signs)


def hint(error: BaseException, site: Site, slot: int, processes: Iterable[Process]) -> str | None:
    text, gpu = _text(error), site.seats[slot % len(site.seats)]
    if is_out_of_gpu_memory(error) and gpu is not None and site.is_local:
        known = {each.worker.pid or 0: f"worker {each.slot}" for each in processes}
        return gpus.holders(gpu, {**known, os.getpid(): "this notebook"})
    if "invalid device ordinal" in text or "Invalid device id" in text:
        return (
            'A worker sees only its own GPU, as "cuda:0". Use nbgpu.device() or "cuda" in place of a number.'
        )
    if "device-side assert" in text or "illegal memory access" in text:
        return "This has broken the worker's CUDA context, so the worker was replaced."
    name = getattr(error, "name", None) if isinstance(error, NameError) else None
    if (
        name is not None
        and name in vars(sys.modules["__main__"])
        and not isinstance(error, UnboundLocalError)
    ):
        return f"The notebook's `{name}` was not sent, since no code names it. Mention it in the cell."
    return None


def death(process: Process, exit: Exit) -> WorkerDied:
    if process.trouble or exit.cause.startswith("could not start"):
        return start_failure(process, exit)
    why = " The system does that when it runs out of memory." if "SIGKILL" in exit.cause else ""
    return WorkerDied(f"Worker {process.slot} {exit.cause}.{why}{last_output(exit)}")


def timeout(seconds: float | None, interruption: BaseException | None) -> ItemTimeout:
    """Its traceback shows where the item had got to."""
    how = " It ignored an interrupt, so its worker was replaced." if interruption is None else ""
    error = ItemTimeout(f"The item ran for longer than its timeout of {seconds:g} s.{how}")
    return error.with_traceback(None if interruption is None else interruption.__traceback__)


def _text(error: BaseException) -> str:
    args = vars(BaseException)["args"].__get__(error)  # a subclass may have put anything under that name
    return args[0] if args and isinstance(args[0], str) else ""
