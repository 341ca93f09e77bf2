"""Packs what an item has returned or raised."""

import os
import sys
import traceback
from typing import Any, NoReturn

from nbgpu._capture.items import is_plain
from nbgpu._errors import RemoteError, TransferError
from nbgpu._frames import trimmed
from nbgpu._runtime.messages import PARCEL, VALUE
from nbgpu._transfer import cuda
from nbgpu._transfer.blame import blame
from nbgpu._transfer.packing import Packer
from nbgpu._transfer.parcel import Route
from nbgpu._transfer.shipping import ship
from nbgpu._workers import stdio


def pack_result(value: object, route: Route) -> tuple[int, Any, list[object]]:
    """The kind of record, its content, and what must stay alive until the notebook has received it."""
    packer = None
    try:
        if is_plain(value):
            return VALUE, value, []
        packer = Packer(route)
        packer.dump(value)
    except (Exception, SystemExit) as error:
        reason = blame("result", value, packer and packer.latest, error)
        raise TransferError(
            f"The item's result cannot be sent to the notebook: {reason}.\n"
            "Return only the parts that you need."
        ) from None
    (parcel,), lent = ship([packer.draft()], route, again=False)
    return PARCEL, parcel, lent


def raisable(error: BaseException) -> BaseException:
    """Raised as themselves, these would end a loop or the kernel, or pass for the user's own interrupt."""
    if not isinstance(error, StopIteration | SystemExit | KeyboardInterrupt | GeneratorExit):
        return error
    return RemoteError(f"The item raised {error!r}.").with_traceback(error.__traceback__)


def end_fork(error: BaseException | None) -> NoReturn:
    """An item's forked child has left the item. It ends as a script would, or it would run the next ones."""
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


def cuda_error() -> Exception | None:
    """Wait for the item's kernels. One that fails now is that item's failure, not the next one's."""
    text = cuda.fault()
    if text is None:
        return None
    torch = sys.modules.get("torch")
    try:
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except Exception as error:
        return error.with_traceback(None)
    return RuntimeError(f"CUDA error: {text}")
