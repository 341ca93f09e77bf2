"""Finds which globals, attributes and modules a piece of code uses.

It reads bytecode, in which the compiler has settled each name's scope, and which a function has even where
its source is lost. It does not follow control flow, so every answer is about what the code may do.
"""

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, FunctionType

from nbgpu._code.paths import Via
from nbgpu._code.write_backs import is_write_back
from nbgpu._code.writes import Write, writes_in_bytecode
from nbgpu._util.walk import Walk

# torch.compile puts these among a function's globals, and its compiled code needs them for the next item too.
COMPILERS_OWN = re.compile(r"^__import_|^__.*\d|_\d{8,}_c\d+$")  # The long number is an `id`.
_IDENTIFIER = re.compile(r"[^\W\d]\w*")
_QUERY_VARIABLE = re.compile(r"@([^\W\d]\w*)")

_GLOBAL_READS = {"LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_FROM_DICT_OR_GLOBALS"}
_ATTRIBUTE_READS = {"LOAD_ATTR", "LOAD_METHOD"}
_CALLS = {"CALL", "PRECALL", "CALL_FUNCTION", "CALL_METHOD"}


@dataclass(frozen=True)
class Facts:
    """What a code object, and the code nested in it, does with global names."""

    reads: frozenset[str]
    """Globals that it may read or delete."""
    stores: frozenset[str]
    """Globals that it may assign."""
    words: frozenset[str]
    """Attribute names, and the parts of strings that look like (dotted) names."""
    attributes: frozenset[str]
    """Attribute names alone."""
    attribute_stores: frozenset[str]
    """Attributes that it may assign."""
    hinted: frozenset[str]
    """Names that it may read through a string: `eval("x")`, `!echo {x}`, `frame.query("a > @x")`."""
    dynamic: bool
    """Whether it may look up names that are only known when it runs."""
    write_backs: frozenset[str]
    """Globals that a function in it plainly changes: `out[i] = v`, `out.append(v)`, `total += v`."""
    imports: frozenset[str]
    """The modules that it may import, with `from a import b` as both `a` and `a.b`."""


@functools.lru_cache(maxsize=4096)
def code_facts(code: CodeType) -> Facts:
    """Analyse the code of a function or of a cell."""
    scan = _Scan()
    scan.add(code, is_nested=False)
    dynamic = bool(scan.reads & {"eval", "exec", "globals"}) or "vars" in scan.called_bare
    stores = [write.name for write in scan.writes if write.rebinds]
    set_attributes = [
        each.path for each in scan.writes if each.is_store and each.path.ends_with(Via.ATTRIBUTE)
    ]
    return Facts(
        # The names that nbgpu compiles into a cell body are not identifiers.
        reads=frozenset(filter(str.isidentifier, scan.reads)),
        stores=frozenset(filter(str.isidentifier, stores)),
        words=frozenset(scan.attributes | _dotted_parts(scan.strings)),
        attributes=frozenset(scan.attributes),
        attribute_stores=frozenset(path.accesses[-1].key for path in set_attributes),
        hinted=frozenset(_hints(scan, dynamic)),
        dynamic=dynamic,
        write_backs=frozenset(write.name for write in scan.writes if is_write_back(write)),
        imports=frozenset(scan.imports),
    )


def facts_reached(functions: Iterable[FunctionType], namespace: Mapping[str, object]) -> Iterator[Facts]:
    """The facts of the functions, then of those in `namespace` that they read, also through others."""

    def read_by(reader: FunctionType) -> list[FunctionType]:
        values = map(namespace.get, sorted(code_facts(reader.__code__).reads))
        return [each for each in values if type(each) is FunctionType and each.__globals__ is namespace]

    return (code_facts(each.__code__) for each in Walk(functions, read_by))


def closure_of(function: FunctionType) -> Iterator[tuple[str, object]]:
    """The variables that a function encloses, with their values."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not assigned yet
            yield name, cell.cell_contents


class _Scan:
    """The names and strings met in a tree of code objects."""

    def __init__(self) -> None:
        self.reads: set[str] = set()
        self.writes: list[Write] = []
        self.attributes: set[str] = set()
        self.strings: set[str] = set()
        self.imports: set[str] = set()
        # `vars()` and `frame.eval(text)` look up names; `vars(args)` and `model.eval()` do not.
        self.called_bare: set[str] = set()
        self.methods_with_arguments: set[str] = set()

    def add(self, code: CodeType, *, is_nested: bool) -> None:
        instructions = list(dis.get_instructions(code))
        self.writes += writes_in_bytecode(code, instructions, is_nested=is_nested)
        self._add_names(instructions, is_nested)
        self._add_calls(instructions)
        self._add_imports(instructions)
        for constant in _flatten(code.co_consts):
            if isinstance(constant, str):
                self.strings.add(constant)
            elif isinstance(constant, CodeType):
                self.add(constant, is_nested=True)
        if is_nested and not code.co_flags & inspect.CO_OPTIMIZED:
            self.reads.update(_class_body_reads(instructions))

    def _add_names(self, instructions: list[dis.Instruction], is_nested: bool) -> None:
        for instruction in instructions:
            op, name = instruction.opname, instruction.argval
            if op in _GLOBAL_READS or (op in ("LOAD_NAME", "DELETE_NAME") and not is_nested):
                self.reads.add(name)
            elif op in _ATTRIBUTE_READS or op in ("STORE_ATTR", "DELETE_ATTR", "IMPORT_FROM"):
                self.attributes.add(name)

    def _add_imports(self, instructions: list[dis.Instruction]) -> None:
        module = ""
        for instruction in instructions:
            if instruction.opname == "IMPORT_NAME":
                self.imports.add(module := instruction.argval)
            elif instruction.opname == "IMPORT_FROM":
                self.imports.add(f"{module}.{instruction.argval}")

    def _add_calls(self, instructions: list[dis.Instruction]) -> None:
        steps = [each for each in instructions if each.opname not in ("PUSH_NULL", "EXTENDED_ARG")]
        for load, following in zip(steps, steps[1:], strict=False):
            is_bare_call = following.opname in _CALLS and following.arg == 0
            if load.opname in ("LOAD_GLOBAL", "LOAD_NAME") and is_bare_call:
                self.called_bare.add(load.argval)
            elif load.opname in _ATTRIBUTE_READS and not is_bare_call:
                self.methods_with_arguments.add(load.argval)


def _class_body_reads(instructions: list[dis.Instruction]) -> Iterator[str]:
    """The names that a class body may find among the globals, because it has not just bound them itself."""
    own: set[str] = set()
    for instruction in instructions:
        op, name = instruction.opname, instruction.argval
        if instruction.is_jump_target or op in ("PUSH_EXC_INFO", "DELETE_NAME"):
            own.clear()
        if op == "STORE_NAME":
            own.add(name)
        elif op == "LOAD_NAME" and name not in own and name != "__annotations__":
            yield name


def _flatten(constant: object) -> Iterator[object]:
    """A constant, or those within it if it is a tuple or a set."""
    if isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from _flatten(part)
    else:
        yield constant


def _dotted_parts(strings: set[str]) -> set[str]:
    split = (string.split(".") for string in strings)
    return {part for parts in split if all(map(str.isidentifier, parts)) for part in parts}


def _hints(scan: _Scan, dynamic: bool) -> set[str]:
    """The names in the code's strings, if it calls something that looks such names up."""
    if dynamic or scan.reads & {"locals", "get_ipython"} or "eval" in scan.methods_with_arguments:
        pattern = _IDENTIFIER
    elif "query" in scan.methods_with_arguments:
        pattern = _QUERY_VARIABLE
    else:
        return set()
    return {name for string in scan.strings for name in pattern.findall(string)}
