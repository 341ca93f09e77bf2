"""Parts from which reducers are built. What they put into a pickle names nothing of nbgpu."""

import copyreg
import operator
from collections.abc import Sequence
from typing import Any

from nbgpu._util import PickledCall


def lacks(cls: type, *hooks: str) -> bool:
    """Whether a class leaves these hooks of pickling as `object` has them."""
    return all(getattr(cls, name, None) is getattr(object, name, None) for name in hooks)


def blank(cls: type) -> tuple[Any, tuple[Any, ...]]:
    """The start of a reduction: an instance on which none of the class's code has run."""
    return copyreg._reconstructor, (cls, object, None)  # type: ignore[attr-defined]


class After(PickledCall):
    """A reduction's state setter that unpickles as `setter`, once the calls in `steps` have been made."""

    def __init__(self, steps: Sequence[PickledCall], setter: Any) -> None:
        super().__init__(operator.getitem, (*steps, setter), -1)
        self._setter = setter

    def __call__(self, target: object, state: object) -> None:
        """Never called: it is here because pickle takes only a callable for a state setter."""
        self._setter(target, state)


def with_attributes(value: Any, changes: dict[str, object], reduced: Any = NotImplemented) -> Any:
    """An object's own reduction, or else `reduced`, with other values for some attributes."""
    if not changes:
        return reduced
    make, arguments, state, *rest = (
        (*value.__reduce_ex__(5), None)[:5] if reduced is NotImplemented else reduced
    )
    if type(state) is not dict or len(rest) < 2:
        return reduced
    return make, arguments, {**state, **changes}, *rest
