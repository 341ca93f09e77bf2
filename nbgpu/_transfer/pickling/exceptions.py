"""Carries an item's exception to the notebook, with its traceback and its chain of causes.

Many exceptions do not survive pickle: their `__init__` takes other arguments than they store, or they hold a
lock. So each part is packed by itself, and the notebook tries in turn: the exception's own pickle, if that
gives the same text; its class with the parts that have arrived; and a `RemoteError`.

Frames cannot travel. The traceback is rebuilt from code that raises at the same file and line.
"""

import ast
import contextlib
import sys
from dataclasses import dataclass
from types import CodeType, TracebackType
from typing import Any

from nbgpu._transfer.memory.payload import Payload
from nbgpu._transfer.pickling.deserializer import unpack
from nbgpu._transfer.pickling.serializer import pack
from nbgpu._transfer.pickling.standard import (
    EXCEPTION_ARGS,
    exception_attributes,
    set_attribute,
    without_init,
)
from nbgpu._util.errors import RemoteError, add_note
from nbgpu._util.frames import trimmed

_GROUP: Any = getattr(sys.modules["builtins"], "BaseExceptionGroup", ())
_LONGEST_CHAIN = 30
_FRAMES_AT_EACH_END = 100  # IPython takes seconds to show the thousands of an endless recursion
_Place = tuple[str, str, int, int, str]  # file, function, its first line, the line that ran, module


@dataclass
class PackedError:
    """An exception in separate parts, so that one that cannot travel does not take the others with it."""

    name: str
    text: str
    frames: list[_Place]
    whole: Payload | None
    kind: Payload | None
    args: list[tuple[Payload | None, str, str]]  # each with its repr and its str
    attributes: dict[str, Payload]
    members: "list[PackedError] | None"
    cause: "PackedError | None"
    context: "PackedError | None"
    suppress_context: bool


class _Described:
    """Stands for an argument that could not travel."""

    def __init__(self, as_repr: str, as_str: str) -> None:
        self._repr, self._str = as_repr, as_str

    def __repr__(self) -> str:
        return self._repr

    def __str__(self) -> str:
        return self._str


def pack_error(error: BaseException) -> PackedError:
    return _pack(error, (), {})


def _pack(error: BaseException, above: tuple[int, ...], done: dict[int, PackedError]) -> PackedError:
    """Pack one error. `done` has those that several links lead to, whose cost would double at each level."""
    if id(error) in done:
        return done[id(error)]
    above = (*above, id(error))

    def linked(other: BaseException | None) -> PackedError | None:
        too_far = id(other) in above or len(above) > _LONGEST_CHAIN
        return None if other is None or too_far else _pack(other, above, done)

    is_group = isinstance(error, _GROUP)
    args = [error.message] if is_group else EXCEPTION_ARGS.__get__(error)  # type: ignore[attr-defined]
    done[id(error)] = PackedError(
        name=type(error).__qualname__,
        text=_safely(str, error),
        frames=_frames(error),
        whole=None if is_group else _try_pack(_OwnReduction(error)),
        kind=_try_pack(type(error)),
        args=[(_try_pack(arg), _safely(repr, arg), _safely(str, arg)) for arg in args],
        attributes={
            name: part for name, value in exception_attributes(error).items() if (part := _try_pack(value))
        },
        members=[_pack(each, above, done) for each in error.exceptions] if is_group else None,  # type: ignore[attr-defined]
        cause=linked(error.__cause__),
        context=None if error.__suppress_context__ else linked(error.__context__),
        suppress_context=error.__suppress_context__,
    )
    return done[id(error)]


class _OwnReduction:
    """Pickles as the exception's own `__reduce__` says."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        return self._error.__reduce__()[:2]


def _frames(error: BaseException) -> list[_Place]:
    frames, entry = [], trimmed(error.__traceback__)
    while entry is not None:
        code, module = entry.tb_frame.f_code, str(entry.tb_frame.f_globals.get("__name__"))
        first = code.co_firstlineno
        frames.append((code.co_filename, code.co_name, first, entry.tb_lineno or first, module))
        entry = entry.tb_next
    del frames[_FRAMES_AT_EACH_END:-_FRAMES_AT_EACH_END]
    return frames


def _safely(describe: Any, value: object) -> str:
    try:
        return str(describe(value))
    except BaseException:
        return f"<unprintable {type(value).__name__}>"


def _try_pack(value: object) -> Payload | None:
    try:
        return pack(value)
    except BaseException:
        return None


def unpack_error(packed: PackedError) -> BaseException:
    """Rebuild an exception. Never raises: what cannot be rebuilt becomes a `RemoteError`."""
    return _unpack(packed, {})


def _unpack(packed: PackedError, done: dict[int, BaseException]) -> BaseException:
    if id(packed) in done:
        return done[id(packed)]
    error = _as_pickled(packed)
    if error is None:  # and not `or`: an exception may be false, or refuse to say
        error = _from_parts(packed, done)
    if error is None:
        error = RemoteError(f"{packed.name}: {packed.text}")
        add_note(error, "Its class cannot be rebuilt in the notebook, so it stands here as a RemoteError.")
    for name, other in (("__cause__", packed.cause), ("__context__", packed.context)):
        set_attribute(error, name, None if other is None else _unpack(other, done))
    set_attribute(error, "__suppress_context__", packed.suppress_context)
    done[id(packed)] = error
    return BaseException.with_traceback(error, _traceback(packed.frames))


def _as_pickled(packed: PackedError) -> BaseException | None:
    """Rebuild it by its own pickle, or give None if it differs, as when `__init__` formats its arguments."""
    try:
        error: BaseException = unpack(packed.whole) if packed.whole else None  # type: ignore[assignment]
        _restore(error, packed)
        now = type(error).__qualname__, str(error), [repr(arg) for arg in EXCEPTION_ARGS.__get__(error)]
        return error if now == (packed.name, packed.text, [arg[1] for arg in packed.args]) else None
    except BaseException:
        return None


def _from_parts(packed: PackedError, done: dict[int, BaseException]) -> BaseException | None:
    try:
        args = [_unpack_or(part, _Described(as_repr, as_str)) for part, as_repr, as_str in packed.args]
        if packed.members is not None:
            args.append([_unpack(member, done) for member in packed.members])
        error = without_init(unpack(packed.kind), tuple(args))  # type: ignore[arg-type]
        _restore(error, packed)
        if _safely(str, error) != packed.text:
            add_note(error, f"In the worker, its text was: {packed.text}")
        return error
    except BaseException:
        return None


def _restore(error: BaseException, packed: PackedError) -> None:
    for name, part in packed.attributes.items():
        with contextlib.suppress(Exception):
            set_attribute(error, name, unpack(part))


def _unpack_or(part: Payload | None, otherwise: object) -> object:
    try:
        return otherwise if part is None else unpack(part)
    except Exception:
        return otherwise


def _traceback(frames: list[_Place]) -> TracebackType | None:
    following = None
    for file, function, first, line, module in reversed(frames):
        try:
            exec(_stand_in(file, function, first, line), {"__name__": module}, {})
        except RuntimeError as error:
            entry: Any = error.__traceback__.tb_next  # type: ignore[union-attr]
            following = TracebackType(following, entry.tb_frame, entry.tb_lasti, line)
    return following


def _stand_in(file: str, function: str, first: int, line: int) -> CodeType:
    """Code that begins at `first` and raises at `line`. IPython needs both to number the source lines."""
    first = min(first, line)
    tree = ast.parse("pass; raise RuntimeError")
    for node in ast.walk(ast.increment_lineno(tree.body[1], line - first)):
        node.col_offset = node.end_col_offset = -1  # type: ignore[attr-defined]  # so nothing is underlined
    code = compile(tree, file, "exec").replace(co_name=function, co_firstlineno=first)
    return code.replace(co_qualname=function) if sys.version_info >= (3, 11) else code
