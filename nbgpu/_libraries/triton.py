"""Triton's kernels. They are compiled again where they arrive."""

from types import FunctionType
from typing import Any

from nbgpu._environment.modules.module_objects import JIT_PACKAGES
from nbgpu._files.library_files import OWNERS
from nbgpu._objects.kinds import KINDS, Kind
from nbgpu._transfer.pickling import deserializer
from nbgpu._transfer.pickling.pickler import (
    SEND,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer

JIT_PACKAGES.add("triton")
KINDS.add("triton", "JITFunction", Kind.INERT)
_TRITON_OPTIONS = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


@reduces("triton", "JITFunction", SEND)
def _reduce_triton_kernel(serializer: Serializer, kernel: Any) -> Any:
    options = {name: getattr(kernel, name) for name in _TRITON_OPTIONS if hasattr(kernel, name)}
    return _triton_kernel, (type(kernel), kernel.fn, options)


def _triton_kernel(kind: Any, function: FunctionType, options: dict[str, Any]) -> Any:
    reusable = deserializer.current().buffers.reusable
    if function.__code__ not in reusable:  # All items share one, which holds the binaries.
        reusable[function.__code__] = kind(function, **options)
    return reusable[function.__code__]


OWNERS.add("triton")
