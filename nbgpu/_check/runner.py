"""Runs the check's steps in a child process, which leaves the notebook as it is and can be killed."""

import contextlib
import dataclasses
import json
import os
import subprocess
import threading
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

from nbgpu._backends.local import boot
from nbgpu._backends.local.folder import make_folder, remove_folder
from nbgpu._check import report
from nbgpu._check.report import CheckStep, StepOutcome

_LAUNCH = CheckStep("import nbgpu", 60, "Install nbgpu again, for this Python.", is_needed=True)
_EXITING = 10  # seconds
_POLL = 0.1  # seconds; on Windows, a longer wait could not be interrupted


def check() -> bool:
    """Print the report, each line as soon as it is known. Say whether every step has passed."""
    _show(report.header())
    outcomes: dict[str, StepOutcome] = {}
    folder = make_folder()
    try:
        while not _run_child(Path(folder), outcomes):
            continue
    finally:
        remove_folder(folder)
    _show(report.summary(list(outcomes.values())))
    return not any(outcome.error for outcome in outcomes.values())


def _run_child(folder: Path, outcomes: dict[str, StepOutcome]) -> bool:
    """Run the steps that have no outcome yet. False if the child was lost, and a new one is to go on."""
    with contextlib.closing(_Child(folder, list(outcomes))) as child:
        step, began = _LAUNCH, monotonic()
        while True:
            try:
                kind, fields = child.next_event(began + step.seconds)
            except _Lost as loss:
                error = str(loss) or f"It had not ended after {step.seconds:g} s."
                _record(StepOutcome(step, monotonic() - began, error=error), outcomes)
                return step.is_needed
            if kind == "begin":
                step, began = CheckStep(**fields), monotonic()
            elif kind == "end":
                _record(StepOutcome(step, monotonic() - began, **fields), outcomes)
                step, began = dataclasses.replace(_LAUNCH, name="go on to the next step"), monotonic()
            else:
                child.wait()
                return True


def _record(outcome: StepOutcome, outcomes: dict[str, StepOutcome]) -> None:
    """Keep and show a step's outcome.

    A new child repeats the steps that the others need. Those are shown again only if they now fail.
    """
    if outcome.step.name not in outcomes or outcome.error:
        outcomes[outcome.step.name] = outcome
        _show(report.lines(outcome))


def _show(text: str) -> None:
    print(text, flush=True)


class _Lost(Exception):
    """The child has died, and the text says how; or it has missed its deadline, and there is no text."""


class _Child:
    """The process that runs the steps. Its standard output has an event on each line."""

    def __init__(self, folder: Path, done: list[str]) -> None:
        self._log = folder / "output"
        self._lines: SimpleQueue[bytes | None] = SimpleQueue()
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                boot.command("nbgpu._check.child:main", os.getpid(), str(folder), done),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,
            )
        threading.Thread(target=self._read, name="nbgpu-check", daemon=True).start()

    def next_event(self, deadline: float) -> tuple[str, dict[str, Any]]:
        """The kind and the fields of the child's next event. Raises `_Lost` if none comes in time."""
        while True:
            try:
                line = self._lines.get(timeout=_POLL)
            except Empty:
                if monotonic() > deadline:
                    raise _Lost from None
                continue
            if line is None:
                raise _Lost(self._death())
            if (event := line.partition(report.EVENT.encode())[2]).endswith(b"\n"):
                kind, fields = json.loads(event)
                return kind, fields

    def wait(self) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # A call into the driver may never return.
            self._process.wait(_EXITING)

    def close(self) -> None:
        """Kill it. Its workers end with it, as those of any notebook do."""
        self._process.kill()
        self.wait()

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                self._lines.put(line)
        self._lines.put(None)

    def _death(self) -> str:
        self.wait()
        code = self._process.returncode or 0
        how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"The checking process {how}." + (f" Its last output: {last}" if last else "")
