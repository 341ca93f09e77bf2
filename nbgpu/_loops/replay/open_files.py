"""Finds the files that the notebook has open for writing while a loop runs."""

import gc
import io
import logging
import os
from collections.abc import Iterable
from types import BuiltinMethodType, FunctionType, ModuleType
from typing import Any

from nbgpu._util import own_attributes
from nbgpu._util.walk import Walk

_MOST_SEARCHED = 500
_MOST_PARTS = 50  # of one object
_FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


def open_for_writing(namespace: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """By real path, the files that are variables, or lie within those that have these names."""
    walk = Walk(map(namespace.get, names), _parts, most=_MOST_SEARCHED, widest=_MOST_PARTS, deepest=4)
    return _by_path([*namespace.values(), *walk])


def is_plain_appending(file: Any) -> bool:
    """Whether it adds its very bytes to a file, as one that compresses them does not."""
    return "a" in str(getattr(file, "mode", ""))


def is_appending(value: object) -> bool:
    """Whether it only adds to a file, through whatever layers."""
    walk = Walk([value], _layers, most=_MOST_SEARCHED, widest=_MOST_PARTS, deepest=8)
    return any(type(each) is io.FileIO and "a" in each.mode for each in walk)


def of_log_handlers() -> dict[str, Any]:
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = (handler for logger in loggers for handler in getattr(logger, "handlers", ()))
    return _by_path(own_attributes(handler).get("stream") for handler in handlers)


def _by_path(values: Iterable[Any]) -> dict[str, Any]:
    files: dict[str, Any] = {}
    for value in values:
        try:
            if type(value) in _FILES and value.writable() and isinstance(value.name, str):
                is_still_there = os.path.samestat(os.fstat(value.fileno()), os.stat(value.name))
                files |= {os.path.realpath(value.name): value} if is_still_there else {}
        except (OSError, ValueError, AttributeError):  # It is closed, or no file of its own.
            continue
    return files


def _layers(value: object) -> Iterable[object]:
    """What a file or a writer of CSV holds, itself or in its attributes."""
    is_layer = isinstance(value, io.IOBase | dict | BuiltinMethodType) or "csv" in type(value).__module__
    return gc.get_referents(value) if is_layer else ()


def _parts(value: object) -> Iterable[object]:
    """What it holds. The file under a compressing one is that one's business."""
    is_opaque = issubclass(type(value), type | ModuleType | FunctionType) or io.IOBase in type(value).__mro__
    return () if is_opaque or type(value) in _FILES else gc.get_referents(value)
