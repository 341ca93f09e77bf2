"""Proxies of a `multiprocessing` manager. A copy talks to the same manager, so all items share the object."""

import functools
import multiprocessing
import sys
import weakref
from types import SimpleNamespace
from typing import Any, NoReturn

from nbgpu._transfer.pickling.pickler import (
    SEND,
    STORE,
    Pickler,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer
from nbgpu._util.errors import TransferError


def is_proxy(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("multiprocessing.managers"), "BaseProxy", ()))


@reduces("multiprocessing", "BaseProxy", SEND)
def reduce_proxy(serializer: Serializer, proxy: Any) -> Any:
    """The pickle holds the manager's key, so it must never be stored."""
    make, arguments, *rest = proxy.__reduce__()
    if make is not sys.modules["multiprocessing.managers"].RebuildProxy:
        return NotImplemented
    key = bytes(proxy._authkey)
    is_notebooks_key = not serializer.homeward and key == multiprocessing.current_process().authkey
    return _connect, (*arguments, key, is_notebooks_key), *rest


@reduces("multiprocessing", "BaseProxy", STORE)
def _refuse(pickler: Pickler, proxy: object) -> NoReturn:
    raise TypeError("it holds a proxy, which is of no use once its multiprocessing manager has ended")


def _connect(
    kind: Any, token: Any, protocol: str, options: dict[str, Any], key: bytes, is_notebooks_key: bool
) -> Any:
    from multiprocessing import managers

    # A proxy that the manager hands out, as a shared dict does its shared lists, uses the process's key.
    if is_notebooks_key and not multiprocessing.active_children():  # These go on using the present one.
        multiprocessing.current_process().authkey = key
    try:
        proxy = managers.RebuildProxy(kind, token, protocol, {**options, "authkey": key})  # type: ignore[attr-defined]
    except (OSError, EOFError, multiprocessing.AuthenticationError) as error:
        raise TransferError(
            f"The multiprocessing manager behind a shared {token.typeid} cannot be reached from here "
            f"({type(error).__name__}). It has been shut down, or is on another machine. Use a running "
            "manager that the workers can reach, or return the values instead."
        ) from None
    # Methods that give a further proxy, such as a dict's `__iter__`, look its class up here.
    proxy._manager = SimpleNamespace(_registry=managers.SyncManager._registry, _state=None)  # type: ignore[attr-defined]
    proxy._callmethod = functools.partial(_call, weakref.ref(proxy))
    return proxy


def _call(reference: "weakref.ref[Any]", *arguments: Any, **keywords: Any) -> Any:
    """Call the manager. After an interrupt hang up, or the next item would get this one's reply."""
    proxy: Any = reference()
    try:
        return type(proxy)._callmethod(proxy, *arguments, **keywords)
    except BaseException as error:
        if not isinstance(error, Exception) and (connection := vars(proxy._tls).pop("connection", None)):
            connection.close()
        raise
