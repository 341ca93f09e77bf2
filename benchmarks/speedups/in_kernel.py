"""Times each loop in a new kernel: plainly, and then in each of nbgpu's forms.

Imports take longer than the loops. So several kernels start together and run their first cell, which leaves
the GPU alone. Nothing is timed until all of them are idle, and then they take their turns one by one.
"""

import contextlib
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speedups import values
from benchmarks.speedups.cases import CASES, CHECKPOINTED, WARM_UP_LENGTH
from benchmarks.speedups.kernel import CellError, Kernel, wait_until_idle
from benchmarks.speedups.memory import Meter

Record = dict[str, Any]

LONGER = 10  # times the usual length
_LIMIT = 60  # seconds for a cell of the usual length
# As `values.flat`. To import that would give the notebook a module of its own, which the cells do not have.
_SAVE = "np.save('.values.npy', np.concatenate([np.asarray(each, np.float32).ravel() for each in {}]))"


def measure(rows: list[str], cores: int, options: Namespace, gpu: str | None) -> Iterator[Record]:
    """The records of these rows on so many cores. `gpu` is the UUID of the GPU to watch."""
    usable = sorted(os.sched_getaffinity(0))
    together = max(1, len(usable) // 2)  # Each kernel's imports take one core, and nbgpu's another.
    for first in range(0, len(rows), together):
        with contextlib.ExitStack() as stack:
            kernels = {}
            for number, row in enumerate(rows[first : first + together]):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                own = [usable[(number * cores + each) % len(usable)] for each in range(cores)]
                kernels[row] = stack.enter_context(contextlib.closing(Kernel(folder, own)))
            for row, error in _run_first_cells(kernels, small=options.small).items():
                kernels.pop(row).close()
                yield {"row": row, "cores": cores, "key": "setup", "error": error}
            wait_until_idle(kernels.values(), 1)
            for row, kernel in kernels.items():
                for record in _Turn(kernel, row, options, gpu).records():
                    yield {"row": row, "cores": cores, **record}
                kernel.close()


def _run_first_cells(kernels: dict[str, Kernel], *, small: bool) -> dict[str, str]:
    """Load nbgpu and import the libraries, in all kernels at once. Gives the errors, by row."""
    for kernel in kernels.values():
        kernel.run("%load_ext nbgpu\nimport nbgpu")
    cells = {row: kernel.send(CASES[row].first_cell(small=small)) for row, kernel in kernels.items()}
    errors = {}
    for row, cell in cells.items():
        try:
            kernels[row].wait(cell)
        except (CellError, OSError) as error:
            errors[row] = str(error)
    return errors


class _Turn:
    """One row's cells, in a kernel that has run the first."""

    def __init__(self, kernel: Kernel, row: str, options: Namespace, gpu: str | None) -> None:
        self._kernel, self._row, self._case, self._options, self._gpu = kernel, row, CASES[row], options, gpu
        self._length = self._case.length_for(options.scale, small=options.small)
        self._limit = _LIMIT * max(1, options.scale)
        self._key = "setup"

    def records(self) -> Iterator[Record]:
        """A record for each figure. A cell that hangs, or a plain one that fails, ends the row."""
        try:
            yield from self._run()
        except (CellError, OSError) as error:
            yield {"key": self._key, "error": str(error)}

    def _run(self) -> Iterator[Record]:
        kernel, case, parts = self._kernel, self._case, self._options.parts
        warm_up = [case.inputs_cell(WARM_UP_LENGTH), case.loop]
        kernel.run("\n".join([case.model, *warm_up, case.inputs_cell(self._length), case.function]))
        kernel.run("import gc; gc.collect()")  # Or the plain cell might pay for the garbage of the imports.
        wait_until_idle([kernel], 0.25)
        self._meter = Meter(kernel.processes(), self._gpu)
        yield self._plain("plain")
        if "loop" in parts:
            for key in "first", "again":
                yield self._mapped(key, f"%%gpu_map{case.loop}", case.result)
        forms = {
            "heading": f"%%gpu_map {case.heading} -o values{case.body}",
            "map": f"values = nbgpu.map(work, {case.items})",
        }
        for form in filter(parts.__contains__, forms):
            for key in [form] if self._options.once else [form, f"{form}-again"]:
                yield self._mapped(key, forms[form], "values")
        if "checkpoint" in parts and self._row == CHECKPOINTED:
            yield from self._with_checkpoints()

    def _with_checkpoints(self) -> Iterator[Record]:
        case = self._case
        yield self._mapped("checkpoint", f"%%gpu_map --checkpoint short{case.loop}", case.result)
        self._length, self._limit = LONGER * self._length, self._limit * 3
        self._kernel.run(case.inputs_cell(self._length))
        cell = f"%%gpu_map --checkpoint long{case.loop}"
        if "long-plain" in self._options.parts:
            yield self._plain("long-plain")
            yield self._mapped("long-checkpoint", cell, case.result)
        else:
            self._plain_seconds *= LONGER
            yield self._mapped("long-checkpoint", cell, case.result, times=LONGER) | {"is_extrapolated": True}

    def _plain(self, key: str) -> Record:
        record = self._timed(key, self._case.loop, with_helpers=False)
        self._plain_seconds, self._expected = record["seconds"], self._values(self._case.result)
        return record | {"values": values.sample(self._expected)}

    def _mapped(self, key: str, cell: str, result: str, times: int = 1) -> Record:
        """Time a cell that uses nbgpu. Its values begin with the plain run's, and are `times` as many."""
        try:
            record = self._timed(key, cell, with_helpers=True)
            got = self._values(result)
        except CellError as error:
            return {"key": key, "error": str(error)}
        workers = int(self._kernel.run("print(len(nbgpu.default_pool().status()))").text.split()[-1])
        record |= {"plain": self._plain_seconds, "workers": workers}
        if times > 1 and len(got) == times * len(self._expected):
            got = got[: len(self._expected)]
        elif times > 1:
            return record | {"error": f"{len(got):,} values in place of {times * len(self._expected):,}"}
        wrong = values.difference(got, self._expected, self._case.tolerance)
        return record | {"error": wrong} if wrong else record

    def _timed(self, key: str, cell: str, *, with_helpers: bool) -> Record:
        self._key = key
        with self._meter.peaks(with_helpers=with_helpers) as peaks:
            seconds, text = self._kernel.run(cell, self._limit)
        said = [line.strip()[:400] for line in text.splitlines() if "nbgpu:" in line or "Warning" in line]
        return {"key": key, "length": self._length, "seconds": seconds, "said": said[:5], **peaks}

    def _values(self, expression: str) -> np.ndarray:
        self._kernel.run(_SAVE.format(expression))
        return np.load(self._kernel.folder / ".values.npy")
