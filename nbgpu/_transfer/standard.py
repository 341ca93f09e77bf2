"""Everyday objects that pickle would refuse, or would copy when it should not."""

import functools
import io
import random
import sys
from typing import Any

from nbgpu._transfer.definitions import is_importable
from nbgpu._transfer.packing import Packer

# Each process has its own of these. `from random import random` holds the first as its `self`.
_GLOBAL_GENERATORS = (("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator"))


def _attribute(module: str, name: str) -> object:
    __import__(module)
    return getattr(sys.modules[module], name)


def reduce_generator(packer: Packer, generator: object) -> Any:
    for module, name in _GLOBAL_GENERATORS:
        if getattr(sys.modules.get(module), name, None) is generator:
            return _attribute, (module, name)
    if type(generator) is random.SystemRandom:
        return random.SystemRandom, ()
    packer.met_shared_state(
        "a random generator, so every item draws the same numbers from it", unless_own=True
    )
    return NotImplemented


def reduce_missing(packer: Packer, missing: object) -> Any:
    return _attribute, ("dataclasses", "MISSING")


def reduce_file(packer: Packer, file: object) -> Any:
    for name in ("stdout", "stderr"):
        if file is getattr(sys, name) or file is getattr(sys, f"__{name}__"):
            return _attribute, ("sys", name)
    if isinstance(file, io.TextIOWrapper):  # cloudpickle would send what it holds, as a StringIO
        raise TypeError("cannot pickle an open file")
    return NotImplemented


def reduce_cache(packer: Packer, cached: Any) -> Any:
    if is_importable(cached):
        return NotImplemented
    attributes = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _new_cache, (cached.__wrapped__, cached.cache_parameters()), attributes


def _new_cache(function: Any, parameters: dict[str, Any]) -> object:
    return functools.lru_cache(**parameters)(function)


def reduce_cached_property(packer: Packer, prop: "functools.cached_property[object]") -> Any:
    return type(prop), (prop.func,), {"attrname": prop.attrname}  # before Python 3.12 it holds a lock
