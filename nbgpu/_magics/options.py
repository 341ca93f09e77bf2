"""Each magic's form and options. Those of a call come from `_calls.options`."""

import keyword
import unicodedata
from dataclasses import dataclass
from typing import Any

from nbgpu._calls.options import OPTIONS, Option, text, variable_names, whole_number


@dataclass(frozen=True)
class Grammar:
    """What the line of one magic may hold, with the form and the example that its errors show."""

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


def _count(value: object) -> int:
    return whole_number(value, least=1)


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


def _variable(value: object) -> tuple[str, str]:
    name, equals, content = text(value).partition("=")
    if not (name and equals):
        raise ValueError
    return name, content


OUT = Option(("-o", "--out"), "a variable's name", _name, key="out")
POOL = Option(("--pool",), "the name of an nbgpu.Pool", lambda value: value, key="pool")
ENV = Option(("--env",), "KEY=VALUE", _variable, key="env")
COPY = Option(("--copy",), "the names of notebook variables", variable_names, key="copy")
STRICT = Option(("--strict",), key="strict")
EXPLAIN = Option(("--explain",), key="explain")
_GPUS = "different indices such as 0,2, all or none"

GPU_MAP = Grammar(
    "%%gpu_map",
    "[options] [for] TARGET in EXPR[:] [options]",
    "j in range(4) -o results",
    (OUT, POOL, *OPTIONS.values(), STRICT, COPY, EXPLAIN),
)
GPU_SETUP = Grammar("%%gpu_setup", "[--pool NAME]", "--pool big", (POOL,))
GPU_ALL = Grammar(
    "%%gpu_all",
    "[-o NAME] [--on 0,2] [--distributed] [--to cpu|cuda] [--timeout S] [--pool NAME]",
    "--on 0 -o weights",
    (
        OUT,
        Option(("--on",), "different worker indices such as 0,2", _workers, key="on"),
        Option(("--distributed",), key="distributed"),
        OPTIONS["to"],
        OPTIONS["timeout"],
        POOL,
    ),
)
GPU_POOL = Grammar(
    "%gpu_pool",
    "[status|start|restart|stop|check] [-n N] [--gpus 0,2|all|none] [--per-gpu K|auto] "
    "[--gpus-per-worker K] [--env KEY=VALUE]... [--ray ADDRESS]",
    "--per-gpu 2",
    (
        Option(("-n",), "a whole number, 1 or more", _count, key="processes"),
        Option(("--gpus",), _GPUS, _indices, choices=("all", "none"), key="gpus"),
        Option(
            ("--per-gpu",), "a whole number, 1 or more, or auto", _count, choices=("auto",), key="per_gpu"
        ),
        Option(("--gpus-per-worker",), "a whole number, 1 or more", _count, key="gpus_per_worker"),
        ENV,
        Option(("--ray",), "the address of a Ray cluster", text, key="ray"),
    ),
    ("status", "start", "restart", "stop", "check"),
)
PLAIN_ACTIONS = ("status", "stop", "check")  # They take no options.
GPU_DEBUG = Grammar("%gpu_debug", "[INDEX]", "3", ())

GRAMMARS = (GPU_MAP, GPU_SETUP, GPU_ALL, GPU_POOL, GPU_DEBUG)
