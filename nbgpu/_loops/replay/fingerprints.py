"""Stands for a variable's value, so that a resumed run can tell whether that is still the same."""

from collections.abc import Mapping

from nbgpu._capture.mementos import content_key
from nbgpu._objects.kinds import is_inert


def content_of(value: object) -> object:
    try:
        return content_key(value)
    except Exception:
        return id(value)


def identities_of(values: Mapping[str, object]) -> dict[str, object]:
    """What tells each value from another, without keeping it alive."""
    return {name: _identity(value) for name, value in values.items()}


def _identity(value: object) -> object:
    if not is_inert(value):
        return id(value)
    try:
        return hash(repr(value))
    except ValueError:  # A whole number has too many digits.
        return hash(value)
