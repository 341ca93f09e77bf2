"""Recognises code that only computes, so that the worker need not look for its traces after each item.

Such code cannot print, start a kernel, or change a folder, a variable or a setting. Looking for those
takes longer than all the rest of a tiny item.
"""

import builtins
import dis
import functools
from collections.abc import Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbgpu._capture.items import is_plain
from nbgpu._code.names import code_facts

_HARMLESS_MODULES = {"math", "cmath", "itertools", "random", "re"}
_HARMLESS_BUILTINS = {
    *("abs", "all", "any", "bin", "bool", "bytes", "chr", "complex", "dict", "divmod", "enumerate", "filter"),
    *("float", "format", "frozenset", "hash", "hex", "int", "isinstance", "len", "list", "map", "max", "min"),
    *("ord", "pow", "range", "repr", "reversed", "round", "set", "sorted", "str", "sum", "tuple", "zip"),
    *(name for name in vars(builtins) if name.endswith("Error")),
}


def only_computes(
    body: CodeType | None, functions: Iterable[FunctionType], namespace: dict[str, Any]
) -> bool:
    """`functions` are all of the notebook's that the call has. Its items must be plain values."""
    functions = list(functions)

    def is_harmless(value: object) -> bool:
        if isinstance(value, ModuleType):
            return value.__name__ in _HARMLESS_MODULES
        return is_plain(value) or any(value is function for function in functions)

    codes = [*([body] if body else []), *(function.__code__ for function in functions)]
    reads = {name for code in codes for name in code_facts(code).reads}
    defaults = [[*(f.__defaults__ or ()), *(f.__kwdefaults__ or {}).values()] for f in functions]
    return (
        not any(map(_reaches_out, codes))
        and all(is_harmless(namespace[name]) for name in reads & namespace.keys())
        and all(name in _HARMLESS_BUILTINS for name in (reads - namespace.keys()) & vars(builtins).keys())
        and all(is_harmless(value) for values in defaults for value in values)
    )


@functools.lru_cache(maxsize=1024)
def _reaches_out(code: CodeType) -> bool:
    imports = any(step.opname == "IMPORT_NAME" for step in dis.get_instructions(code))
    nested = any(_reaches_out(each) for each in code.co_consts if isinstance(each, CodeType))
    return imports or nested or any(word.startswith("_") for word in code_facts(code).words)
