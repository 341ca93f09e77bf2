"""beartype's settings and forward references, which the functions that it checks hold."""

import functools
import sys
from typing import Any

from nbgpu._objects.kinds import KINDS, Kind
from nbgpu._transfer.pickling.definitions import is_importable, reduce_class
from nbgpu._transfer.pickling.pickler import (
    RECORD,
    SEND,
    STORE,
    Pickler,
    reduces,
)
from nbgpu._transfer.pickling.serializer import Serializer

KINDS.add("beartype", "BeartypeConf", Kind.INERT)


@reduces("beartype", "BeartypeConf", SEND, RECORD, STORE)  # Keys that are in use come from its own pickle.
def _reduce_settings(pickler: Pickler, settings: Any) -> Any:
    """Reduce beartype's settings to a call. Plain pickle would write them into its shared default object."""
    return functools.partial(settings.__class__, **settings.kwargs), ()


@reduces("beartype", "BeartypeForwardRefMetaclass", SEND)
def _reduce_forward_reference(serializer: Serializer, reference: type) -> Any:
    """Reduce beartype's stand-in for a hint in quotes. It looks its class up by name, so that goes too."""
    named: Any = vars(sys.modules["__main__"]).get(reference.__name__)
    if issubclass(type(named), type) and not is_importable(named):
        serializer.met(named)
    return reduce_class(serializer, reference)
