"""The text of the check's report, and the steps and outcomes that it tells of."""

import os
import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import metadata

from nbgpu import _devices as devices
from nbgpu._check.redaction import redact
from nbgpu._devices import host_memory, placement
from nbgpu._util import VERSION, byte_size

EVENT = "nbgpu-check "  # begins the child's lines; Python's start-up files may print others

_PACKAGES = ("torch", "numpy", "ipython", "ipykernel", "cloudpickle", "nvidia-ml-py")
_VARIABLES = ("NBGPU_START", "NBGPU_TRANSFER", "OMP_NUM_THREADS", *devices.REPORTED_VARIABLES)
_LONGEST_TEXT = 600
_INDENT = " " * 8


@dataclass(frozen=True)
class CheckStep:
    """One thing that the check tries."""

    name: str
    seconds: float  # after which it counts as hung
    advice: str  # for a failure that brings none of its own
    is_needed: bool = False  # by all later steps


@dataclass(frozen=True)
class StepOutcome:
    """How a step ended. It has passed if `error` is empty."""

    step: CheckStep
    seconds: float
    detail: str = ""
    error: str = ""
    advice: str = ""
    warnings: Sequence[str] = ()


def header() -> str:
    """The top of the report: the versions, the system, and the environment variables that matter."""
    conda = " (conda)" if os.path.isdir(os.path.join(sys.base_prefix, "conda-meta")) else ""
    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    variables = [f"{name}={redact(os.environ[name])}" for name in _VARIABLES if name in os.environ]
    return (
        f"nbgpu {VERSION} on Python {platform.python_version()}{conda}\n"
        f"packages:  {', '.join(_packages())}\n"
        f"system:    {system}, {placement.usable_cores()} cores, {byte_size(host_memory.total())}\n"
        f"variables: {' '.join(variables) or 'none that matter'}\n"
    )


def lines(outcome: StepOutcome) -> str:
    """A step's line, and below it any warnings, and a failure's cause and fix."""
    verdict = "FAILED" if outcome.error else "warning" if outcome.warnings else "ok"
    first, *rest = outcome.detail.splitlines() or [""]
    rest += [f"warning: {_short(text)}" for text in outcome.warnings]
    if outcome.error:
        rest += [f"cause: {_short(outcome.error)}", f"fix: {outcome.advice or outcome.step.advice}"]
    line = f"{verdict:<8}{outcome.step.name} ({outcome.seconds:.1f} s){': ' if first else ''}{first}"
    return f"\n{_INDENT}".join([line, *rest])


def summary(outcomes: Sequence[StepOutcome]) -> str:
    failed = [outcome.step for outcome in outcomes if outcome.error]
    if not failed:
        return f"\nAll {len(outcomes)} steps passed."
    cut_short = " The rest could not run." if any(step.is_needed for step in failed) else ""
    return f"\n{len(failed)} of {len(outcomes)} steps failed.{cut_short}"


def _packages() -> Iterator[str]:
    for name in _PACKAGES:
        try:
            yield f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            yield f"no {name}"


def _short(text: str) -> str:
    """One line. Of a long text it keeps both ends, as a dead worker's last output comes last."""
    line, half = " ".join(redact(text).split()), _LONGEST_TEXT // 2
    return line if len(line) <= _LONGEST_TEXT else f"{line[:half]} ... {line[-half:]}"
