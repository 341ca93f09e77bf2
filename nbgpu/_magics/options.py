"""Each magic's form and options, and the values that an option takes."""

import keyword
import math
import operator
import os
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Option:
    names: tuple[str, ...]
    key: str
    """Its keyword in the Python API."""
    wants: str = ""
    """What its value must be, in words. A flag has none."""
    convert: Callable[[Any], object] | None = None
    """Takes text, or the object that a `{expr}` gave. Raises ValueError or TypeError."""
    choices: tuple[str, ...] = ()
    """Words that stand for themselves."""


@dataclass(frozen=True)
class Grammar:
    magic: str
    form: str
    example: str
    options: tuple[Option, ...]
    actions: tuple[str, ...] = ()

    @property
    def by_name(self) -> dict[str, Option]:
        return {name: option for option in self.options for name in option.names}


def _name(value: object) -> str:
    if not isinstance(value, str) or not value.isidentifier() or keyword.iskeyword(value):
        raise ValueError
    return unicodedata.normalize("NFKC", value)  # as Python does with the names in code


def whole_number(value: Any, least: int = 0) -> int:
    number = int(value) if isinstance(value, str) else operator.index(value)
    if isinstance(value, bool) or number < least:
        raise ValueError
    return number


def _count(value: object) -> int:
    return whole_number(value, least=1)


def _seconds(value: Any) -> float:
    if not 0 < float(value) < math.inf:
        raise ValueError
    return float(value)


def _indices(value: Any) -> list[int]:
    if isinstance(value, str):
        value = value.split(",")
    indices = list(map(whole_number, value if hasattr(value, "__len__") else [value]))
    if len(set(indices)) < len(indices):
        raise ValueError
    return indices


def _workers(value: object) -> list[int]:
    if not (indices := _indices(value)):
        raise ValueError
    return indices


def _text(value: Any) -> str:
    text = os.fspath(value)
    if not isinstance(text, str) or not text or "\0" in text:
        raise ValueError
    return text


def _folder(value: object) -> str:
    return os.path.expanduser(_text(str(value) if isinstance(value, int) else value))


def _variable(value: object) -> tuple[str, str]:
    name, equals, text = _text(value).partition("=")
    if not (name and equals):
        raise ValueError
    return name, text


def _choices_only(value: object) -> object:
    raise ValueError


OUT = Option(("-o", "--out"), "out", "a variable's name", _name)
POOL = Option(("--pool",), "pool", "the name of an nbgpu.Pool", lambda value: value)
TO = Option(("--to",), "to", "cpu or cuda", _choices_only, ("cpu", "cuda"))
TIMEOUT = Option(("--timeout",), "timeout", "a number of seconds above 0", _seconds)
ENV = Option(("--env",), "env", "KEY=VALUE", _variable)

GPU_MAP = Grammar(
    "%%gpu_map",
    "[options] [for] TARGET in EXPR[:] [options]",
    "j in range(4) -o results",
    (
        OUT,
        POOL,
        Option(("--keep-going",), "keep_going"),
        Option(("--retries",), "retries", "a whole number, 0 or more", whole_number),
        TIMEOUT,
        Option(("--resume",), "resume"),
        Option(("--checkpoint",), "checkpoint", "a folder", _folder),
        TO,
        Option(("--seed",), "seed", "a whole number, 0 or more, or off", whole_number, ("off",)),
        Option(("--isolate",), "isolate"),
        Option(("--background",), "background"),
        Option(("-q", "--quiet"), "quiet"),
    ),
)
GPU_SETUP = Grammar("%%gpu_setup", "[--pool NAME]", "--pool big", (POOL,))
GPU_ALL = Grammar(
    "%%gpu_all",
    "[-o NAME] [--on 0,2] [--distributed] [--to cpu|cuda] [--timeout S] [--pool NAME]",
    "--on 0 -o weights",
    (
        OUT,
        Option(("--on",), "on", "different worker indices such as 0,2", _workers),
        Option(("--distributed",), "distributed"),
        TO,
        TIMEOUT,
        POOL,
    ),
)
GPU_POOL = Grammar(
    "%gpu_pool",
    "[status|start|restart|stop] [-n N] [--gpus 0,2|all|none] [--per-gpu K|auto] [--env KEY=VALUE]... "
    "[--ray ADDRESS]",
    "--per-gpu 2",
    (
        Option(("-n",), "processes", "a whole number, 1 or more", _count),
        Option(("--gpus",), "gpus", "different indices such as 0,2, all or none", _indices, ("all", "none")),
        Option(("--per-gpu",), "per_gpu", "a whole number, 1 or more, or auto", _count, ("auto",)),
        ENV,
        Option(("--ray",), "ray", "the address of a Ray cluster", _text),
    ),
    ("status", "start", "restart", "stop"),
)
GPU_DEBUG = Grammar("%gpu_debug", "[INDEX]", "3", ())

GRAMMARS = (GPU_MAP, GPU_SETUP, GPU_ALL, GPU_POOL, GPU_DEBUG)
