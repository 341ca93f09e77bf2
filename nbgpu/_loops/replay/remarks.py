"""What a mapped loop says beside its conflicts: where it has gained little, or may have differed."""

from collections.abc import Mapping, Sequence
from time import monotonic

from nbgpu._calls.call import CallHandle
from nbgpu._loops.divide.program import Step
from nbgpu._loops.replay.shared_files import SharedFiles

_WORTH_A_REMARK = 2.0  # seconds in the notebook


class Remarks:
    """Gathers them over all rounds of the loop that begins in `line` of the cell's `source`."""

    def __init__(self, source: Sequence[str], line: int) -> None:
        self.files = SharedFiles()
        self._source, self._line = source, line
        self._unbound: dict[str, str] = {}
        self.has_drawn = False  # a pass has used random numbers that the plain loop would not have
        self._has_told_of_time = self._has_told_of_turns = self._has_told_of_loss = False

    def note_times(self, call: CallHandle, steps: Mapping[Step, float], reading: float) -> None:
        """Say so as soon as one step, or reading the input, has taken most of the time."""
        least = max(_WORTH_A_REMARK, (monotonic() - call.began) / 2)
        slowest = max(steps, key=steps.__getitem__, default=None)
        if self._has_told_of_time:
            return
        if slowest is not None and steps[slowest] > least:
            call.say(
                f"line {slowest.line} takes most of the time. It runs in the notebook, one pass after "
                f"another, since it needs `{slowest.name}`. --explain shows more."
            )
        elif reading > least:
            call.say(
                f"making the items in line {self._line} takes most of the time, and the notebook does that. "
                "To have the workers do it, loop over what they are made from, and make each in the body."
            )
        else:
            return
        self._has_told_of_time = True

    def note_turns(self, call: CallHandle, name: str) -> None:
        """Say so, once, where passes wait for each other at a file."""
        if not self._has_told_of_turns:
            self._has_told_of_turns = True
            call.say(
                f"passes take turns at `{name}`, in their order. They run side by side if each writes only "
                "files of its own, and writes them anew."
            )

    def note_lost_file(self, call: CallHandle, cause: str) -> None:
        if not self._has_told_of_loss:
            self._has_told_of_loss = True
            call.say(f"finished passes run again, as {cause}.")

    def note_unbound(self, names: Mapping[str, str]) -> None:
        self._unbound = dict(names)

    def conclude(self, call: CallHandle) -> None:
        if self.has_drawn and call.options["seed"] is None:
            call.remark = (
                "Passes drew random numbers that they had not seeded, so those are not the plain loop's. "
                "A seed at the start of each pass gives both the same."
            )
        for name, reason in self._unbound.items():
            if reason:
                call.say(f"`{name}` is left unbound, as it cannot be sent to the notebook: {reason}.")
        if file := self.files.appended_to:
            call.say(
                f"passes have appended to `{file}` side by side, so not in their order. "
                "To keep that, open the file in the cell, and write to it in the loop itself."
            )
        if file := self.files.overwritten:
            call.warnings.setdefault(
                f"Several passes have written `{file}` side by side, so it may not be the last one's. "
                "Give each pass a file of its own, or write it after the loop."
            )
