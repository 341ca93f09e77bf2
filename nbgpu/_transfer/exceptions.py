"""Exceptions, with their tracebacks and chains, even those that pickle cannot put together again."""

import ast
import contextlib
import sys
from dataclasses import dataclass
from types import CodeType, MemberDescriptorType, TracebackType
from typing import Any

from nbgpu._errors import RemoteError, add_note
from nbgpu._frames import trimmed
from nbgpu._transfer.arrival import unpack
from nbgpu._transfer.packing import Packer, pack
from nbgpu._transfer.parcel import Parcel

_GROUP: Any = getattr(sys.modules["builtins"], "BaseExceptionGroup", ())
_ARGS = vars(BaseException)["args"]  # a subclass may have put anything under that name
_LONGEST_CHAIN = 30
_FRAMES_AT_EACH_END = 100  # IPython takes seconds to show the thousands of an endless recursion
# `AttributeError.obj` may be a whole model; the others travel in their own way.
_NOT_SENT = {"obj", "message", "exceptions", "__suppress_context__", "__weakref__"}

_Place = tuple[str, str, int, int, str]  # file, function, its first line, the line that ran, module


@dataclass
class PackedError:
    """An exception in separate parts, so that one that cannot travel does not take the others with it."""

    name: str
    text: str
    frames: list[_Place]
    whole: Parcel | None
    kind: Parcel | None
    args: list[tuple[Parcel | None, str, str]]  # each with its repr and its str
    attributes: dict[str, Parcel]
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
    """`done` spares the exceptions that several links lead to, whose cost would double at each level."""
    if id(error) in done:
        return done[id(error)]
    above = (*above, id(error))

    def linked(other: BaseException | None) -> PackedError | None:
        too_far = id(other) in above or len(above) > _LONGEST_CHAIN
        return None if other is None or too_far else _pack(other, above, done)

    is_group = isinstance(error, _GROUP)
    args = [error.message] if is_group else _ARGS.__get__(error)  # type: ignore[attr-defined]
    done[id(error)] = PackedError(
        name=type(error).__qualname__,
        text=_safely(str, error),
        frames=_frames(error),
        whole=None if is_group else _try_pack(_Itself(error)),
        kind=_try_pack(type(error)),
        args=[(_try_pack(arg), _safely(repr, arg), _safely(str, arg)) for arg in args],
        attributes={name: part for name, value in _attributes(error).items() if (part := _try_pack(value))},
        members=[_pack(each, above, done) for each in error.exceptions] if is_group else None,  # type: ignore[attr-defined]
        cause=linked(error.__cause__),
        context=None if error.__suppress_context__ else linked(error.__context__),
        suppress_context=error.__suppress_context__,
    )
    return done[id(error)]


class _Itself:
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


def _attributes(error: BaseException) -> dict[str, object]:
    members = (vars(base).items() for base in type(error).__mro__)
    slots = {name for items in members for name, each in items if isinstance(each, MemberDescriptorType)}
    found = {}
    for name in slots - _NOT_SENT:
        with contextlib.suppress(Exception):
            found[name] = getattr(error, name)
    return {**{name: value for name, value in found.items() if value is not None}, **vars(error)}


def _safely(describe: Any, value: object) -> str:
    try:
        return str(describe(value))
    except BaseException:
        return f"<unprintable {type(value).__name__}>"


def _try_pack(value: object) -> Parcel | None:
    try:
        return pack(value)
    except BaseException:
        return None


def unpack_error(packed: PackedError) -> BaseException:
    """Never raises: what cannot be rebuilt becomes a `RemoteError`."""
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
        _set(error, name, None if other is None else _unpack(other, done))
    _set(error, "__suppress_context__", packed.suppress_context)
    done[id(packed)] = error
    return BaseException.with_traceback(error, _traceback(packed.frames))


def _as_pickled(packed: PackedError) -> BaseException | None:
    """An `__init__` that formats its arguments does so a second time here, which the comparison catches."""
    try:
        error: BaseException = unpack(packed.whole) if packed.whole else None  # type: ignore[assignment]
        _restore(error, packed)
        same_args = [repr(arg) for arg in _ARGS.__get__(error)] == [as_repr for _, as_repr, _ in packed.args]
        return (
            error
            if same_args and (type(error).__qualname__, str(error)) == (packed.name, packed.text)
            else None
        )
    except BaseException:
        return None


def _from_parts(packed: PackedError, done: dict[int, BaseException]) -> BaseException | None:
    try:
        args = [_unpack_or(part, _Described(as_repr, as_str)) for part, as_repr, as_str in packed.args]
        if packed.members is not None:
            args.append([_unpack(member, done) for member in packed.members])
        error = _without_init(unpack(packed.kind), tuple(args))  # type: ignore[arg-type]
        _restore(error, packed)
        if _safely(str, error) != packed.text:
            add_note(error, f"In the worker, its text was: {packed.text}")
        return error
    except BaseException:
        return None


def _without_init(kind: Any, args: tuple[object, ...]) -> BaseException:
    builtin: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    try:
        error: BaseException = builtin.__new__(kind, *args)
    except TypeError:  # a class written in C has its own layout
        error = kind.__new__(kind, *args)
    _ARGS.__set__(error, args)
    return error


def _restore(error: BaseException, packed: PackedError) -> None:
    for name, part in packed.attributes.items():
        with contextlib.suppress(Exception):
            _set(error, name, unpack(part))


def _unpack_or(part: Parcel | None, otherwise: object) -> object:
    try:
        return otherwise if part is None else unpack(part)
    except Exception:
        return otherwise


def _set(error: BaseException, name: str, value: object) -> None:
    BaseException.__setattr__(error, name, value)  # also on a frozen dataclass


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


def reduce_exception(packer: Packer, error: BaseException) -> Any:
    """An exception that is data: part of a result, or of a captured variable."""
    if type(error).__module__ == "builtins" or type(error).__reduce__ is not BaseException.__reduce__:
        return NotImplemented
    return _without_init, (type(error), _ARGS.__get__(error)), _attributes(error), None, None, _set_all


def _set_all(error: BaseException, attributes: dict[str, object]) -> None:
    for name, value in attributes.items():
        _set(error, name, value)
