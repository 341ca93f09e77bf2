"""The error for a loop whose passes depend on each other."""

from collections.abc import Iterable, Sequence

from nbgpu._util.errors import Error

_MOST_LINES = 3
PLAIN_CELL = "run the cell without %%gpu_map"


def quoted(numbers: Iterable[int], lines: Sequence[str]) -> str:
    """Some lines of the cell, with their numbers."""
    return "".join(f"\n  line {n}: {lines[n - 1].strip()}" for n in sorted(set(numbers))[:_MOST_LINES])


def refusal(reason: str, where: str, *, copy: str | None = None, advice: str = "") -> Error:
    """Make the error, with what the user can do.

    `reason` names the variable, `where` is from `quoted`, and `copy` is a name for `--copy`.
    """
    fixes = [advice] if advice else []
    if copy:
        fixes.append(
            f"If every pass is meant to start from the present `{copy}`, and what it changes there is to be "
            f"thrown away, add --copy {copy}."
        )
    fixes.append(f"If the passes must follow one another, as epochs do, {PLAIN_CELL}.")
    return Error("\n".join([f"The passes of this loop cannot run side by side: {reason}.{where}", *fixes]))
