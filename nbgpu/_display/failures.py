"""Failed items in words."""

from collections import defaultdict
from collections.abc import Mapping

from nbgpu._display.brief import brief, brief_error
from nbgpu._display.layout import counted

_MOST_KINDS = 8
_MOST_INDICES = 5


def line(noun: str, index: int, value: object, error: BaseException) -> str:
    if noun == "item":
        name = f"item {index} ({brief(value, 60)})"
    elif noun == "call":
        name = f"a call with {brief(value, 60)}" if value else "a call"
    else:
        name = f"{noun} {index}"
    return f"nbgpu: {name} failed: {brief_error(error)}"


def summary(noun: str, errors: Mapping[int, BaseException], total: int) -> str:
    """One line for each type of exception, the commonest first, with the text of its first case."""
    by_type: defaultdict[type, list[int]] = defaultdict(list)
    for index in sorted(errors):
        by_type[type(errors[index])].append(index)
    kinds = sorted(by_type.values(), key=len, reverse=True)
    lines = [f"nbgpu: {len(errors):,} of {counted(total, noun)} failed:"]
    lines += [f"  {_named(noun, kind)}: {brief_error(errors[kind[0]])}" for kind in kinds[:_MOST_KINDS]]
    if rest := kinds[_MOST_KINDS:]:
        lines.append(f"  and {sum(map(len, rest)):,} more, with {counted(len(rest), 'other type')} of error")
    return "\n".join(lines)


def _named(noun: str, indices: list[int]) -> str:
    shown = ", ".join(map(str, indices[:_MOST_INDICES]))
    more = f" and {len(indices) - _MOST_INDICES:,} more" if len(indices) > _MOST_INDICES else ""
    return f"{noun}{'s' if len(indices) > 1 else ''} {shown}{more}"
