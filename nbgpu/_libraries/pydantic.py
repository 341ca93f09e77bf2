"""pydantic's models and validated functions, which hold the namespace where they were made."""

from collections.abc import Mapping
from typing import Any

from nbgpu._transfer.pickling.pickler import (
    reduces,
)
from nbgpu._transfer.pickling.skeletons import CLASS_ATTRIBUTES


@reduces("pydantic", "ValidateCallWrapper")
def _reduce_validated_call(pickler: object, wrapper: Any) -> Any:
    """Reduce `validate_call`, less the namespace from which its validators were made."""
    if not getattr(wrapper, "__pydantic_complete__", True):
        wrapper._create_validators()
    make, arguments, (attributes, slots), *_ = wrapper.__reduce_ex__(5)
    needed = {name: part for name, part in slots.items() if name not in ("ns_resolver", "config_wrapper")}
    return make, arguments, (attributes, needed)


@CLASS_ATTRIBUTES.register("pydantic", "BaseModel")
def _without_namespace(own: Mapping[str, Any]) -> dict[str, Any]:
    """Under IPython 7 pydantic takes a cell for a function, and keeps all the globals in the class."""
    is_needless = own.get("__pydantic_complete__") and own.get("__pydantic_parent_namespace__")
    return {"__pydantic_parent_namespace__": None} if is_needless else {}
