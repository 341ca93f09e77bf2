"""OpenCV, which reads and writes images in C++, and has its random generator there."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import xxhash

from nbgpu._environment.seeds import opaque_generators
from nbgpu._files.in_c import opens_in_c
from nbgpu._files.uses import Access
from nbgpu._util.libraries import in_worker

opens_in_c("cv2", "imread", "0 filename", Access.READ)
opens_in_c("cv2", "imwrite", "0 filename", Access.SAVE)


@in_worker("cv2")
def _seed_with_each_item(cv2: ModuleType) -> None:
    """Its generator's state cannot be read, so the functions that use it say when they do."""
    set_seed = cv2.setRNGSeed

    def seed() -> None:
        set_seed(xxhash.xxh32_intdigest(repr(opaque_generators.stream).encode()) >> 1)

    for name in ("randn", "randu", "randShuffle", "setRNGSeed"):
        setattr(cv2, name, _noting_use(getattr(cv2, name)))
    opaque_generators.seeders.append(seed)
    seed()


def _noting_use(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        opaque_generators.note_use()
        return function(*args, **keywords)

    return call
