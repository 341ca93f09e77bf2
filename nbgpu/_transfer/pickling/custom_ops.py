"""Operators made by `torch.library.custom_op`. The receiver registers one with its own dispatcher."""

import importlib
import inspect
from types import FunctionType
from typing import Any

from nbgpu._code.names import closure_of
from nbgpu._transfer.pickling.pickler import BasePickler

_PLAIN_PARTS = ("_init_fn", "_abstract_fn", "_setup_context_fn", "_backward_fn")
_defined: dict[str, Any] = {}


def reduce_custom_op(serializer: BasePickler, op: Any) -> Any:
    home = op._init_fn.__globals__.get("__name__") if type(op._init_fn) is FunctionType else "__main__"
    if home != "__main__" or serializer.homeward:
        return _registered, (home, op._qualname)
    kernels = {device: _kernel(each) for device, each in op._backend_fns.items()}
    state = {name: getattr(op, name) for name in _PLAIN_PARTS}, kernels, getattr(op, "_vmap_fn", None)
    casts = getattr(op, "_autocast_dtype", {})
    return _define, (op._namespace, op._name, op._schema, casts), state, None, None, _implement


def _kernel(registered: Any) -> Any:
    """The user's function, which torch 2.4 keeps as it is, and later versions wrap."""
    inner = inspect.unwrap(registered)
    is_wrapper = getattr(inner, "__module__", None) == "torch._library.custom_ops"
    return dict(closure_of(inner))["fn"] if is_wrapper else registered


def _registered(module: str, name: str) -> Any:
    importlib.import_module(module)
    return importlib.import_module("torch._library.custom_ops").OPDEFS[name]


def _define(namespace: str, name: str, schema: str, casts: dict[str, Any]) -> Any:
    """The same object for each copy of an operator, since compiled code refers to it."""
    op = _defined.get(key := f"{namespace}::{name}")
    if op is None or (op._schema, getattr(op, "_autocast_dtype", {})) != (schema, casts):
        op = importlib.import_module("torch._library.custom_ops").CustomOpDef(namespace, name, schema, None)
        for device, dtype in casts.items():
            op.register_autocast(device, dtype)
    _defined[key] = op
    return op


def _implement(op: Any, state: tuple[dict[str, Any], dict[str | None, Any], Any]) -> None:
    parts, kernels, batched = state
    vars(op).update(parts)
    for device, kernel in kernels.items():
        op.register_kernel(device, kernel)
    if batched is not None:
        op.register_vmap(batched)
