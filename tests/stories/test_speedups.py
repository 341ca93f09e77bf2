"""`python -m benchmarks.speedups`: its run with tiny models, and the section that it writes."""

import json
import subprocess
import sys

import pytest

from benchmarks import report
from tests.kernel import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs CPU affinity and /proc")


def run(module, *arguments):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def write_run(path, *records):
    run = {
        "machine": {"gpu": "Some GPU", "cores": 16, "memory": 128, "system": "Linux"},
        "versions": {"torch": "2.4"},
        "command": "python -m benchmarks.speedups",
        "small": False,
        "steps": ["warm"],
        "records": records,
    }
    path.write_text(json.dumps({"runs": [run]}))
    return path


def timing(row, key, seconds, **more):
    own = {"values": [1, 2]} if key in ("plain", "joblib") else {"plain": 8}
    common = {"row": row, "cores": 2, "key": key, "length": 5, "seconds": seconds, "workers": 2, "said": []}
    return common | own | more


def table_row(folder, start):
    lines = (folder / "benchmarks.md").read_text("utf-8").splitlines()
    return next([cell.strip() for cell in line.split("|")[2:-1]] for line in lines if line.startswith(start))


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_loop_is_timed_and_checked_in_every_form(tmp_path):
    done = run("benchmarks.speedups", "--small", "--rows", "generation", "--cores", 1, "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    [found] = json.loads((tmp_path / "speedups.json").read_text())["runs"]
    assert [record["key"] for record in found["records"]] == [
        *("plain", "first", "again", "heading", "heading-again", "map", "map-again"),
        *("checkpoint", "long-checkpoint", "joblib"),
    ]
    assert {record["workers"] for record in found["records"][1:-1]} == {1}
    assert all(table_row(tmp_path, "| `generate`"))


def test_later_figures_replace_earlier_ones_and_a_wrong_value_has_no_speed_up(tmp_path):
    earlier = [timing(row, "plain", 8) for row in ("folds", "patching")]
    earlier += [timing("folds", "again", 7), timing("patching", "again", 1)]
    later = [
        timing("folds", "again", 4),
        timing("folds", "first", 16),
        timing("folds", "joblib", 2),
        timing("patching", "first", 1, error="3 of 9 values differ"),
        timing("patching", "joblib", 2, values=[1, 3]),
    ]
    files = write_run(tmp_path / "a.json", *earlier), write_run(tmp_path / "b.json", *later)
    assert run("benchmarks.speedups", "--report", *files, "--out", tmp_path).returncode == 1
    assert table_row(tmp_path, "| Five folds") == ["8 s", "0.50", "2.00", "2 / 2", "", "", "4.00 (2)"]
    assert table_row(tmp_path, "| Activation") == ["8 s", "fails", "8.00", "2 / 2", "", "", "fails"]
    assert table_row(tmp_path, "| **Geometric") == ["", "", "**4.00**", "", "", "", ""]


def test_a_core_count_that_lacks_a_loop_has_no_mean(tmp_path):
    records = [
        timing("folds", "again", 4),
        timing("patching", "again", 16),
        timing("folds", "again", 1, cores=16),
    ]
    results = write_run(tmp_path / "a.json", *records)
    assert run("benchmarks.speedups", "--report", results, "--out", tmp_path).returncode == 0
    assert (tmp_path / "benchmarks.md").read_text("utf-8").count("Geometric") == 1
    assert table_row(tmp_path, "| **Geometric")[2] == "**1.00**"


def test_each_command_rewrites_only_its_own_part_of_the_page(tmp_path):
    page, before = tmp_path / "benchmarks.md", (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    page.write_text(before, "utf-8")
    for seconds in 4, 2:
        results = write_run(tmp_path / "a.json", timing("folds", "again", seconds))
        assert run("benchmarks.speedups", "--report", results, "--out", tmp_path).returncode == 0
    section, rest = page.read_text("utf-8").split(report.AFTER_SPEED_UPS)
    assert section.startswith("# Benchmarks\n\n## Speed-ups") and "4.00" in section and "2.00" not in section
    assert rest.lstrip() == before[before.index("## Other measurements") :]
    results = write_run(tmp_path / "b.json", {"step": "warm", "key": "warm", "who": "nbgpu", "samples": [9]})
    assert run("benchmarks", "--report", results, "--out", tmp_path).returncode == 0
    assert page.read_text("utf-8").startswith(section) and table_row(tmp_path, "| Warm map")[0] == "9 s"
