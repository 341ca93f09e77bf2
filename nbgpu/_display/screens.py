"""Where a call's output goes: under a notebook's cell, or to a terminal or a log."""

from typing import Protocol

from nbgpu._display.cell import Cell
from nbgpu._display.inbox import Display
from nbgpu._display.panel import Panel
from nbgpu._display.terminal import Terminal
from nbgpu._util.libraries import private_of
from nbgpu._util.process import current_shell


class Screen(Protocol):
    """What shows a call's output and its panel. One thread at a time uses it."""

    notice_stream: str  # "stdout" or "stderr": where notices and finished bars go, which are no errors

    def write(self, stream: str, text: str) -> None:
        """Add whole lines."""

    def show(self, display: Display) -> None:
        """Add a display."""

    def update(self, display: Display) -> None:
        """Give a display that was shown its new content."""

    def send_held(self, now: float, *, everything: bool) -> None:
        """Show what was held back, if its time has come."""

    def held_lines(self) -> list[str]:
        """The latest lines that are held back, for the panel to show meanwhile."""

    def reserve(self) -> None:
        """Keep a place for the panel above the output that follows."""

    def draw(self, panel: Panel, now: float) -> None:
        """Show the panel, in place of the last one."""

    def finish(self, panel: Panel) -> None:
        """Replace the panel for good."""


def current_screen() -> Screen:
    """The screen of the code that is running now. It stays the same when other cells run later."""
    publisher = getattr(current_shell(), "display_pub", None)
    if private_of("ZMQDisplayPublisher", publisher, "session") is not None:
        return Cell(publisher)
    is_capture = private_of("CapturingDisplayPublisher", publisher, "outputs") is not None
    return Terminal(publisher if is_capture else None)
