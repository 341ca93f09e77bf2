"""The check's child process: runs each step, and tells the notebook as it begins and ends."""

import contextlib
import dataclasses
import json
import os
import threading
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

from nbgpu import _devices as devices
from nbgpu._check.report import EVENT
from nbgpu._check.steps import Failed, Machine
from nbgpu._util import errors


def main(notebook: int, folder: str, done: list[str]) -> None:
    """Run the steps that are not `done`, and those that the others need in any case."""
    threading.Thread(target=_end_with, args=(psutil.Process(notebook),), daemon=True).start()
    with (
        open(os.dup(1), "w", encoding="ascii") as events,
        contextlib.closing(Machine(Path(folder))) as machine,
    ):
        os.dup2(2, 1)

        def tell(kind: str, fields: dict[str, Any]) -> None:
            print(EVENT + json.dumps([kind, fields]), file=events, flush=True)

        for step, run in machine.steps():
            if step.is_needed or step.name not in done:
                tell("begin", dataclasses.asdict(step))
                tell("end", outcome := _attempt(run))
                if step.is_needed and "error" in outcome:
                    break
        tell("done", {})


def _attempt(run: Callable[[], str]) -> dict[str, Any]:
    """Run a step, and return fields for its `StepOutcome`."""
    outcome: dict[str, Any] = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", errors.Warning)
        try:
            outcome["detail"] = run()
        except Exception as error:
            outcome = _describe(error)
    own = (str(each.message) for each in caught if issubclass(each.category, errors.Warning))
    return {**outcome, "warnings": list(dict.fromkeys(own))}


def _describe(error: Exception) -> dict[str, str]:
    if isinstance(error, Failed):
        return {"error": str(error), "advice": error.advice}
    advice = ""
    if isinstance(error, errors.OptionError):
        advice = "Correct the setting that the cause names."
    elif devices.is_gpu_taken(error):
        advice = devices.EXCLUSIVE_MODE
    elif devices.is_out_of_memory(error):
        advice = "Free some GPU memory, as with %gpu_pool stop. The check needs up to 3 GiB on each GPU."
    return {"error": errors.type_and_text(error), "advice": advice}


def _end_with(notebook: psutil.Process) -> None:
    """Exit when the notebook has ended, so that this process and its workers do not outlive it."""
    with contextlib.suppress(psutil.Error):
        while notebook.is_running() and notebook.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.2)
    os._exit(1)
