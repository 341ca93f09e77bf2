"""Runs nbgpu and its peers on the same work, checks every result, and writes a table and a chart.

    python -m benchmarks                              everything
    python -m benchmarks --only loops --who nbgpu joblib
    python -m benchmarks --only cuda to-gpu --who nbgpu joblib
    python -m benchmarks --report a/results.json b/results.json --out docs

Each run is added to results.json in the folder given by --out, figure by figure. The report there covers all
of that file, and a later figure replaces an earlier one. Of an earlier report, the section that
`python -m benchmarks.speedups` writes and all below the last marker line are kept.
The exit status is 1 if a step of nbgpu failed.
"""

import argparse
import json
import shlex
import signal
import sys
import time
from pathlib import Path

from benchmarks import report
from benchmarks.rows import UNITS
from benchmarks.steps import CONTESTANTS, PEERS, SECTIONS, STEPS, can_run, jobs_of
from benchmarks.supervisor import Supervisor


def parse():
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    listing = "; ".join(f"{s} ({', '.join(n for n in STEPS if STEPS[n].section == s)})" for s in SECTIONS)
    add = parser.add_argument
    add("--only", nargs="+", choices=[*SECTIONS, *STEPS], default=SECTIONS, metavar="NAME", help=listing)
    add(
        "--who",
        nargs="+",
        choices=CONTESTANTS,
        default=CONTESTANTS,
        metavar="WHO",
        help=", ".join(CONTESTANTS),
    )
    add("--small", action="store_true", help="tiny sizes, to see that it all runs")
    add("--effort", type=float, default=1, metavar="X", help="spend X times as long on repeats")
    add_file_options(parser)
    return parser.parse_args()


def add_file_options(parser):
    """Where the results go, and which earlier ones to report instead of a run."""
    add = parser.add_argument
    add("--out", type=Path, default=Path("benchmark-results"), metavar="DIR", help="default: %(default)s")
    add(
        "--report",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="run nothing; merge these results, in this order",
    )


def load(path):
    try:
        return json.loads(path.read_text(encoding="utf-8"))["runs"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"{path} is not a results.json of this benchmark: {error}")


def save(runs, path):
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps({"runs": runs}), encoding="utf-8")
    draft.replace(path)


def command(options):
    """Without --out, which says nothing about the figures."""
    words = ["--only", *options.only] if options.only != SECTIONS else []
    words += ["--who", *options.who] if options.who != CONTESTANTS else []
    words += ["--small"] * options.small + ["--effort", f"{options.effort:g}"] * (options.effort != 1)
    return shlex.join(["python", "-m", "benchmarks", *words])


def measure(options, runs, path):
    began = time.monotonic()
    supervisor = Supervisor(options.out / "log.txt", small=options.small, effort=options.effort)
    steps = [name for name, step in STEPS.items() if {name, step.section} & set(options.only)]
    libraries = sorted({library for name in steps for library in STEPS[name].libraries})
    run = supervisor.describe_machine([peer for peer in PEERS if peer in options.who], libraries)
    print(report.hardware(run), flush=True)
    has_gpu = bool(run["machine"]["gpu"])
    if skipped := [name for name in steps if not can_run(name, has_gpu=has_gpu, small=options.small)]:
        print(f"Skipped, for lack of a GPU: {', '.join(skipped)}")
    steps = [name for name in steps if name not in skipped]
    run |= {"command": command(options), "small": options.small, "steps": steps, "records": []}
    runs.append(run)
    for contestant in dict.fromkeys(options.who):
        if contestant in PEERS and contestant not in run["versions"]:
            print(f"Skipped, as it is not installed: {contestant}")
            continue
        for record in records_of(contestant, steps, supervisor):
            run["records"].append(record)
            save(runs, path)
            key = record.get("key", record["step"])
            text = f"FAILED: {record['error']}" if "error" in record else record.get("note")
            text = text or report.amount(record["samples"], UNITS.get(key, "s"))
            print(f"{time.monotonic() - began:4.0f} s  {record['who']:18}{key:20}{text}", flush=True)
    return not any("error" in record and record["who"].startswith("nbgpu") for record in run["records"])


def records_of(contestant, steps, supervisor):
    loops = [name for name in steps if STEPS[name].section == "loops"]
    yield from supervisor.run_loops(contestant, jobs_of(contestant, loops))
    jobs = jobs_of(contestant, [name for name in steps if name not in loops])
    if jobs or "cold" in steps:
        # The script's cold start is of little interest, so it is not repeated.
        yield from supervisor.run(contestant, jobs, repeat_cold="cold" in steps and contestant != "script")


def write_report(runs, folder):
    try:
        from benchmarks.chart import draw
    except ImportError as error:
        print(f"No chart: {error}. Install matplotlib, and use --report.")
        has_chart = False
    else:
        has_chart = draw(runs, folder / "benchmarks.png")
    text = report.markdown(runs, "benchmarks.png" if has_chart else None)
    page = folder / "benchmarks.md"
    earlier = page.read_text(encoding="utf-8") if page.exists() else ""
    kept = report.hand_written(earlier)
    text = report.with_speed_ups(f"{text}\n{kept}" if kept else text, report.speed_ups(earlier))
    page.write_text(text, encoding="utf-8")
    for table in report.tables(report.Figures(runs)):
        print(f"\n{table}")
    print(f"\nThe whole report is in {page}")


def main():
    options = parse()
    sys.stdout.reconfigure(errors="replace")
    options.out.mkdir(parents=True, exist_ok=True)
    if options.report:
        return write_report([run for path in options.report for run in load(path)], options.out)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the contestant is ended too
    path = options.out / "results.json"
    runs = load(path) if path.exists() else []
    try:
        has_passed = measure(options, runs, path)
    except KeyboardInterrupt:
        has_passed = False
    if runs:
        write_report(runs, options.out)
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
