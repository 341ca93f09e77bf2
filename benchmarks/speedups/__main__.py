"""Times notebook loops on one GPU: plainly, under nbgpu's defaults, and by joblib tuned by hand. Needs Linux.

    python -m benchmarks.speedups --cores all 2                everything
    python -m benchmarks.speedups --rows folds --parts loop
    python -m benchmarks.speedups --report a/speedups.json b/speedups.json --out docs

Each run is added to speedups.json in the folder given by --out, figure by figure, and a later figure replaces
an earlier one. The tables become the first section of benchmarks.md there, whose other sections are kept.
The exit status is 1 if a cell failed or gave other values than the plain loop.
"""

import argparse
import contextlib
import os
import platform
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import nbgpu
from benchmarks import report
from benchmarks.__main__ import add_file_options, load, save
from benchmarks.speedups import by_joblib, in_kernel, page
from benchmarks.speedups.cases import CASES, CHECKPOINTED
from benchmarks.supervisor import OFFLINE
from nbgpu._devices import Gpu, visible_gpus

PARTS = ["loop", "heading", "map", "checkpoint", "joblib"]
_LIBRARIES = ["torch", "transformers", "tokenizers", "pillow", "scikit-learn", "joblib"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speedups",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    usable, add = len(os.sched_getaffinity(0)), parser.add_argument

    def cores(word: str) -> int:
        if word != "all" and not 0 < int(word) <= usable:
            raise ValueError
        return usable if word == "all" else int(word)

    add("--rows", nargs="+", choices=CASES, default=list(CASES), metavar="ROW", help=", ".join(CASES))
    add(
        "--parts",
        nargs="+",
        choices=[*PARTS, "long-plain"],
        default=PARTS,
        metavar="PART",
        help=f"default: {', '.join(PARTS)}. long-plain also times the plain loop beside the long checkpoint",
    )
    add("--cores", nargs="+", type=cores, default=[usable], metavar="N", help="numbers, or all (the default)")
    add("--scale", type=float, default=1, metavar="X", help="make the loops X times as long")
    add("--once", action="store_true", help="do not repeat the heading form and nbgpu.map")
    add("--small", action="store_true", help="tiny models, to see that it all runs; needs no GPU")
    add_file_options(parser)
    return parser.parse_args()


def describe(options: argparse.Namespace, gpu: Gpu | None) -> dict[str, Any]:
    """A run without records. Its command leaves out --out, which says nothing about the figures."""
    words = ["--cores", *map(str, options.cores)]
    words += ["--rows", *options.rows] if options.rows != list(CASES) else []
    words += ["--parts", *options.parts] if options.parts != PARTS else []
    words += ["--scale", f"{options.scale:g}"] * (options.scale != 1)
    words += ["--once"] * options.once + ["--small"] * options.small
    machine = {
        "gpu": gpu and gpu.name,
        "cores": len(os.sched_getaffinity(0)),
        "memory": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
    }
    versions = {"Python": platform.python_version(), "nbgpu": nbgpu.__version__}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    command = shlex.join(["python", "-m", "benchmarks.speedups", *words])
    return {
        "machine": machine,
        "versions": versions,
        "command": command,
        "small": options.small,
        "records": [],
    }


def records(options: argparse.Namespace, gpu: Gpu | None) -> Iterator[dict[str, Any]]:
    core_counts, parts = list(dict.fromkeys(options.cores)), set(options.parts)
    rows = [
        row
        for row in dict.fromkeys(options.rows)
        if parts & {"loop", "heading", "map"} or ("checkpoint" in parts and row == CHECKPOINTED)
    ]
    for cores in core_counts:
        yield from in_kernel.measure(rows, cores, options, gpu and gpu.uuid)
    if "joblib" in parts:
        yield from by_joblib.measure(options.rows, core_counts, options, gpu and gpu.memory)


def progress(record: dict[str, Any]) -> str:
    ratio = page.speed_up(record)
    parts = [
        f"{record['row']:11}{record['cores']:3} cores  {record['key']:16}",
        f"{record['seconds']:6.2f} s" if "seconds" in record else "",
        f"{ratio:5.2f} x" if ratio else "",
        f"{record['workers']:2} workers" if "workers" in record else "",
        *(f"{where} {record[where]:.1f} GiB" for where in ("gpu", "host") if where in record),
        f"FAILED: {record['error']}" if "error" in record else "",
        *record.get("said", ()),
    ]
    return "  ".join(filter(None, parts))


def measure(options: argparse.Namespace, runs: list[dict[str, Any]], path: Path) -> None:
    gpu, *others = visible_gpus() or [None]
    if not (gpu or options.small):
        sys.exit("There is no GPU. --small runs without one.")
    os.environ.update(OFFLINE)
    if others:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
    began = time.monotonic()
    runs.append(run := describe(options, gpu))
    with contextlib.closing(records(options, gpu)) as found:
        for record in found:
            run["records"].append(record)
            save(runs, path)
            print(f"{time.monotonic() - began:4.0f} s  {progress(record)}", flush=True)


def main() -> None:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    path, was_stopped = options.out / "speedups.json", False
    runs = [run for each in options.report or filter(Path.exists, [path]) for run in load(each)]
    if not options.report:
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the kernels are ended too
        try:
            measure(options, runs, path)
        except KeyboardInterrupt:
            was_stopped = True
    section, file = page.section(runs), options.out / "benchmarks.md"
    earlier = file.read_text(encoding="utf-8") if file.exists() else ""
    file.write_text(report.with_speed_ups(earlier, section), encoding="utf-8")
    print(f"\n{section.partition('### Method')[0]}The whole report is in {file}")
    sys.exit(1 if was_stopped or page.Figures(runs).failures else 0)


if __name__ == "__main__":
    main()
