"""A conflict: the reason why a pass cannot be taken from the workers, and what the user is told of it."""

import enum
from collections.abc import Collection, Sequence

from nbgpu._util.errors import Error, TransferError, type_and_text

_MOST_LINES = 3
_INDEPENDENT = "Workers can share a loop whose passes need nothing from each other, as one over folds does."


class Remedy(enum.IntEnum):
    """The least that makes the loop right again. Each discards the passes that ran ahead."""

    ADAPT = 0  # the workers begin anew from the notebook's state, with what the conflict has shown
    RETRY = 1  # the same with nothing learnt, so it may well come again
    PLAIN_PASS = 2  # one pass runs in the notebook first
    PLAIN_LOOP = 3  # all the rest does


class Conflict(BaseException):
    """Raised where a pass may differ from the plain loop's. The loop's own handlers let it through.

    Args:
        reason: What was found, as a clause that names the variable.
        names: The variables concerned.
        remedy: What to do, unless the same conflict keeps coming.
        lines: The lines of the cell that are to blame, the most telling first. By default, all with `names`.
        advice: What would let the loop run in the workers.
        error: The class of the error under `--strict`.
    """

    def __init__(
        self,
        reason: str,
        names: Collection[str] = (),
        remedy: Remedy = Remedy.PLAIN_LOOP,
        *,
        lines: Sequence[int] = (),
        advice: str = "",
        error: type[Error] = Error,
    ) -> None:
        self.reason, self.names, self.remedy = reason, list(names), remedy
        self.lines, self.advice, self._error = list(lines), advice, error

    def notice(self, source: Sequence[str], *, is_for_now: bool = False) -> str:
        """The one line that says why the loop runs plainly. `source` has the lines of the cell."""
        where = f" (line {self.lines[0]}: {source[self.lines[0] - 1].strip()})" if self.lines else ""
        if is_for_now:
            return (
                f"the loop runs in the notebook for as long as {self.reason}{where}. "
                f"If only one pass does, the workers take over after it. {self.advice}".rstrip()
            )
        return f"the loop runs in the notebook, as {self.reason}{where}. {self.advice or _INDEPENDENT}"

    def refusal(self, source: Sequence[str], why_strict: str) -> Error:
        """The error in place of a plain run. `why_strict` is the option or the name that rules that out."""
        return self._error(
            f"The passes of this loop cannot run side by side: {self.reason}.{quoted(self.lines, source)}\n"
            f"{self.advice or _INDEPENDENT}\nWithout {why_strict}, the loop would run in the notebook."
        )

    def too_late(self, source: Sequence[str]) -> Error:
        """The error for a conflict that has already had an effect, which cannot be undone."""
        return Error(
            f"The passes of this loop cannot run side by side: {self.reason}.{quoted(self.lines, source)}\n"
            "That showed too late to be undone, so do not use the results.\n"
            + (self.advice or "Run the cell without %%gpu_map.")
        )


class LateConflict(Conflict):
    """A conflict that no remedy can make good."""


def transfer_conflict(error: BaseException, remedy: Remedy) -> Conflict:
    """The conflict for a value that cannot travel, or for work that does not fit into a worker."""
    if not isinstance(error, TransferError):
        reason = f"the workers' copies do not fit ({type_and_text(error).partition('.')[0]})"
        advice = "Add --share for the variables that the passes only read, or use fewer workers."
        return Conflict(reason, (), remedy, advice=advice, error=TransferError)
    sentence = str(error).partition("\n")[0].rstrip(".")
    reason = sentence[0].lower() + sentence[1:] if sentence[1].islower() else sentence
    names = [error.variable] if error.variable.isidentifier() else []
    advice = error._advice or "Make it inside the loop, or use only the parts of it that you need."
    return Conflict(reason, names, remedy, advice=advice, error=TransferError)


def quoted(numbers: Sequence[int], source: Sequence[str]) -> str:
    """Some lines of the cell, with their numbers."""
    first = list(dict.fromkeys(numbers))[:_MOST_LINES]
    return "".join(f"\n  line {n}: {source[n - 1].strip()}" for n in sorted(first))
