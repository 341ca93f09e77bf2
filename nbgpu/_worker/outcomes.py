"""Packs what an item has returned or raised."""

import os
import sys
import traceback
from typing import Any, NoReturn

from nbgpu._backends.local import stdio
from nbgpu._objects.blame import blame
from nbgpu._protocol.messages import PAYLOAD, VALUE
from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.memory.routing import make_payloads
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.errors import RemoteError, TransferError
from nbgpu._util.frames import trimmed

_MOST_PARTS = 10_000


def pack_result(value: object, route: Route, exported: list[object]) -> tuple[int, Any]:
    """Pickle an item's value, and give the kind and the content of its `Outcome`.

    GPU memory that the notebook will read in place is added to `exported`, and must live until it has.
    """
    serializer = None
    try:
        if is_plain(value):
            return VALUE, value
        serializer = Serializer(route)
        serializer.dump(value)
    except (Exception, SystemExit) as error:
        reason = blame("result", value, serializer and serializer.latest, error)
        rest = _sendable_parts(value, route) if _has_parts(value) else None
        kept = "" if rest is None else " The others are in this error's `.partial`."
        failure = TransferError(
            f"The item's result cannot be sent to the notebook: {reason}.\n"
            f"Return only the parts that you need.{kept}"
        )
        failure.partial = rest
        raise failure from None
    (payload,), owners = make_payloads([serializer.draft()], route, again=False)
    exported += owners
    return PAYLOAD, payload


def _has_parts(value: Any) -> bool:
    return isinstance(value, dict | list | tuple) and len(value) <= _MOST_PARTS


def _sendable_parts(value: Any, route: Route, depth: int = 3) -> object:
    """A plain container like `value`, with None in the place of each part that cannot be sent."""

    def sendable(part: object) -> object:
        try:
            Serializer(route).dump(part)
        except (Exception, SystemExit):
            return _sendable_parts(part, route, depth - 1) if depth and _has_parts(part) else None
        return part

    if isinstance(value, dict):
        return {key: sendable(part) for key, part in value.items() if sendable(key) is key}
    return (list if isinstance(value, list) else tuple)(map(sendable, value))


def raisable(error: BaseException) -> BaseException:
    """The error to raise in the notebook for an item's.

    As themselves, some would end a loop or the kernel, or pass for the user's own interrupt. Those are
    wrapped.
    """
    if not isinstance(error, StopIteration | SystemExit | KeyboardInterrupt | GeneratorExit):
        return error
    return RemoteError(f"The item raised {error!r}.").with_traceback(error.__traceback__)


def end_fork(error: BaseException | None) -> NoReturn:
    """End a forked child that has returned from its item, as a script ends. It must not run the next."""
    code = 1
    try:
        request = error.code if isinstance(error, SystemExit) else error
        if request is None or isinstance(request, int):
            code = request or 0
        elif isinstance(request, BaseException):
            traceback.print_exception(type(request), request, trimmed(request.__traceback__))
        else:
            print(request, file=sys.stderr)
        stdio.flush()
    finally:
        os._exit(code & 0xFF)
