"""Tells a resumed run whether an outlet, such as a file or a figure, still has the earlier passes' part."""

from collections.abc import Mapping
from typing import Any

from nbgpu._calls.sources import Same
from nbgpu._loops.divide.division import Division
from nbgpu._loops.divide.survey import CURRENT_FIGURE
from nbgpu._loops.divide.variables import VariableKind
from nbgpu._loops.replay import open_files
from nbgpu._loops.replay.variable_kinds import current_figure, kind_of_value, outlet_in
from nbgpu._objects import traits


class Outlets:
    """Those of one loop. `first` has the targets of its first pass.

    `names` are all of them, and `lasting` those that are there before the passes.
    """

    def __init__(self, namespace: dict[str, Any], first: Mapping[str, object]) -> None:
        self._namespace = namespace
        found = {name: outlet_in(value) for name, value in first.items()}
        self._items = {name: Same(outlet) for name, outlet in found.items() if outlet is not None}

    def divide_anew(self, division: Division) -> None:
        survey = division.survey
        self.names = frozenset(division.roles.outlets)
        self._drawing = {
            name for name in self.names if name == CURRENT_FIGURE or survey.kind(name) is VariableKind.PYPLOT
        }
        self.draw = bool(self._drawing)
        self.lasting = self.names - (survey.bound - self._items.keys())
        self.lasting -= set() if division.shares_figure else self._drawing

    def label(self, name: str) -> str:
        """What a message calls any name of the loop."""
        return "the figure" if name in self._drawing else f"`{name}`"

    def mark(self, name: str) -> Same:
        """Equal as long as the name stands for the same outlet."""
        if name in self._items:
            return self._items[name]
        return Same(current_figure() if name in self._drawing else self._namespace.get(name))

    def keeps_output(self, name: str) -> bool:
        """Whether what was written to it is still there. A bar or a logger only shows what it is told."""
        value = self.mark(name).get()
        is_only_shown = type(value) in traits.BARS or kind_of_value(value) is VariableKind.LOGGER
        return name in self._drawing or not (value is None or is_only_shown)

    def has_part(self, name: str, at_end: object) -> bool | None:
        """Whether it has what an earlier run has written, at the end of which it had that mark.

        None if the passes may be replayed or skipped alike. Of a plain file, `AppendedRows` sees to that.
        """
        value = self._namespace.get(name)
        files = open_files.open_for_writing({name: value}, [name]).values()
        if not self.keeps_output(name) or (files and all(map(open_files.is_plain_appending, files))):
            return None
        if name in self._drawing and at_end == Same(None):  # Its figures have all been shown.
            return None
        return open_files.is_appending(value) or self.mark(name) == at_end
