"""Lets a pass's bookkeeping draw from the random streams that the pass has seeded."""

from typing import Any

from nbgpu._loops.streams import set_states, states_of


class PassStreams:
    """Gives the notebook's generators the states that one pass reports, until `end`."""

    def __init__(self) -> None:
        self._own: dict[str, Any] = {}  # the notebook's states, which its input goes on with
        self._reported: dict[str, Any] = {}

    def take(self, states: dict[str, Any]) -> bool:
        """Go on from these states. False if the bookkeeping has drawn numbers that the work has drawn too."""
        now = states_of(states)
        if any(name in self._reported and self._reported[name] != now[name] for name in now):
            return False
        self._own = now | self._own
        set_states(states)
        self._reported |= states_of(states)
        return True

    def end(self) -> dict[str, Any]:
        """Give the notebook its own states back. Gives those that the plain loop would have now."""
        if not self._own:
            return {}
        last = states_of(self._own)
        set_states(self._own)
        return last
