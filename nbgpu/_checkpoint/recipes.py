"""What a call computes: its code, and the plain values that the code uses."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from nbgpu._checkpoint.sources import code_lines, same_code
from nbgpu._checkpoint.survey import Survey

if TYPE_CHECKING:
    from nbgpu._code.body import Body

BODY = "<body>"
FUNCTION = "<function>"


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Texts that are the same after a restart, unless the user changed something."""

    code: Mapping[str, str]
    """The source of the body, and of functions, classes and methods by their qualified names."""
    values: Mapping[str, str]
    """A description of each variable that holds settings."""


def recipe(body: "Body | None", fn: object | None, captured: Mapping[str, object]) -> Recipe:
    """Describe a call of a cell body or of `fn` that sends the notebook's `captured` globals."""
    survey = Survey()
    for name in sorted(captured):
        survey.add(name, captured[name])
    if fn is not None:
        survey.add(FUNCTION, fn)
    code = survey.code()
    if body is not None:
        code[BODY] = f"# for {' '.join((body.target or '').split())}\n{body.source}"
    return Recipe(code, survey.values)


def recipe_of_classes(classes: Iterable[type]) -> Recipe:
    survey = Survey()
    for cls in classes:
        survey.add(cls.__qualname__, cls)
    return Recipe(survey.code(), survey.values)


def changes(old: Recipe, new: Recipe, *, only_shared: bool = False) -> list[str]:
    """A phrase for each difference."""
    found = []
    for before, after, compare in (old.code, new.code, _code_change), (old.values, new.values, _value_change):
        for name in sorted(before.keys() & after.keys()):
            if change := compare(name, before[name], after[name]):
                found.append(f"{_label(name)} {change}")
    if not only_shared:
        old_names, new_names = {*old.code, *old.values}, {*new.code, *new.values}
        found += [f"{_label(name)} is new" for name in sorted(new_names - old_names)]
        found += [f"{_label(name)} is no longer used, or is data" for name in sorted(old_names - new_names)]
        # A function became a number, or it gained or lost its defaults or closure.
        moved = (old.code.keys() ^ new.code.keys()) | (old.values.keys() ^ new.values.keys())
        found = found or [f"{_label(name)} changed" for name in sorted(moved)]
    return found


def _label(name: str) -> str:
    return {BODY: "the cell's body", FUNCTION: "the function"}.get(name, f"`{name}`")


def _code_change(name: str, before: str, after: str) -> str | None:
    if name == BODY:
        (old_target, _, before), (target, _, after) = before.partition("\n"), after.partition("\n")
        if old_target.replace(" ", "") != target.replace(" ", ""):
            return f"was run `{old_target[2:]}` and is now run `{target[2:]}`"
    if same_code(before, after):
        return None
    difference = list(difflib.unified_diff(code_lines(before), code_lines(after), n=0))[2:]
    lines = [f"      {line[0]} {line[1:].strip()[:100]}" for line in difference if line[0] in "+-"]
    return "\n".join(["changed:", *lines[:6]])


def _value_change(name: str, before: str, after: str) -> str | None:
    return None if before == after or same_code(before, after) else f"was {before} and is now {after}"
