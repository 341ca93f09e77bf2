"""Parametrized modules, and loaders with live workers. torch refuses to pickle either."""

import sys
from typing import Any

from nbgpu._transfer.pickling.rebuilding import After, blank, lacks
from nbgpu._util import PickledCall, own_attributes

_PARAMETRIZE = "torch.nn.utils.parametrize"


def is_parametrized(cls: type) -> bool:
    """Whether it is the class that torch makes for one module, to compute that module's weights."""
    return getattr(vars(cls).get("__getstate__"), "__module__", None) == _PARAMETRIZE


def reduce_parametrized(module: Any) -> Any:
    """Reduce a parametrized module. The copy gets a class of its own, since that refers to its instance."""
    cls: Any = type(module)
    if not is_parametrized(cls) or not lacks(cls, "__reduce__", "__reduce_ex__"):
        return NotImplemented
    parametrize, base = sys.modules[_PARAMETRIZE], cls.__base__
    steps = [PickledCall(parametrize._inject_new_class, module)]
    names = [name for name, member in vars(cls).items() if isinstance(member, property)]
    steps += [PickledCall(parametrize._inject_property, module, name) for name in names]
    return *blank(base), base.__getstate__(module), None, None, After(steps, base.__setstate__)


def reduce_loader(loader: Any) -> Any:
    """Reduce a DataLoader without its persistent workers. Its copy starts its own."""
    if own_attributes(loader).get("_iterator") is None:
        return NotImplemented
    make, arguments, state, *rest = (*loader.__reduce_ex__(5), None)[:5]
    return make, arguments, {**state, "_iterator": None} if type(state) is dict else state, *rest
