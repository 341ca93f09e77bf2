import importlib.util
import json
import subprocess
import sys

import psutil
import pytest

from benchmarks import report, steps
from benchmarks.supervisor import ROOT, Supervisor


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def write_run(path, records):
    run = {
        "machine": {"gpu": "Some GPU", "cores": 16, "memory": 128, "system": "Linux"},
        "versions": {"torch": "2.4"},
        "command": "python -m benchmarks",
        "small": False,
        "steps": [record["step"] for record in records],
        "records": records,
    }
    path.write_text(json.dumps({"runs": [run]}))
    return path


def timing(step, who, *samples):
    return {"step": step, "key": step, "who": who, "samples": samples}


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_installed_contestant_is_measured_and_reported(tmp_path):
    benchmarks("--small", "--only", "numpy", "--out", tmp_path)
    [run] = json.loads((tmp_path / "results.json").read_text())["runs"]
    peers = [peer for peer, module in steps.MODULES.items() if importlib.util.find_spec(module)]
    assert [record for record in run["records"] if "error" in record] == []
    measured = {record["who"] for record in run["records"] if record["key"] == "numpy-again"}
    assert measured == {"nbgpu", "script", *peers, *(f"{peer} tuned" for peer in peers)}
    assert len({record["samples"][0] for record in run["records"] if record["key"] == "threads"}) == 1
    assert "| 4 items read a NumPy global again |" in (tmp_path / "benchmarks.md").read_text("utf-8")


@pytest.mark.slow
def test_independent_and_dependent_loops_are_timed_beside_their_plain_cells(tmp_path):
    names = ["independent-loop", "epoch-loop", "stateful-loop", "saving-loop", "reading-loop"]
    supervisor = Supervisor(tmp_path / "log.txt", small=True, effort=1)
    records = list(supervisor.run("nbgpu", steps.jobs_of("nbgpu", names), repeat_cold=False))
    assert [record for record in records if "error" in record] == []
    page = report.markdown(json.loads(write_run(tmp_path / "a.json", records).read_text())["runs"])
    assert page.count("| the plain cell: ") == len(names)


@pytest.mark.slow
def test_a_search_is_timed_beside_optunas_own(tmp_path):
    supervisor = Supervisor(tmp_path / "log.txt", small=True, effort=1)
    records = list(supervisor.run("nbgpu", steps.jobs_of("nbgpu", ["log", "search"]), repeat_cold=False))
    assert [record for record in records if "error" in record] == []
    page = report.markdown(json.loads(write_run(tmp_path / "a.json", records).read_text())["runs"])
    assert "trials/min | `study.optimize`: " in page and "| `nbgpu.log` of a float |" in page


@pytest.mark.slow
def test_a_loop_is_timed_beside_the_plain_loop_and_leads_the_report(tmp_path):
    supervisor = Supervisor(tmp_path / "log.txt", small=True, effort=1)
    records = list(supervisor.run_loops("nbgpu", steps.jobs_of("nbgpu", ["strings"])))
    assert [record for record in records if "error" in record] == []
    times = {(record["who"], record["key"]): min(record["samples"]) for record in records}
    assert list(times) == [("plain loop", "strings"), ("nbgpu", "strings"), ("nbgpu", "strings-again")]
    assert min(times.values()) >= 5 * 0.02
    results = write_run(tmp_path / "a.json", [timing("warm", "nbgpu", 9), *records])
    page = report.markdown(json.loads(results.read_text())["runs"])
    assert page.index("| 200 items of 20 ms that slice a list") < page.index("| Warm map of 2 items")


def test_a_loops_figures_stand_beside_the_plain_loops_or_say_why_they_are_missing(tmp_path):
    records = [
        timing("resnet", "plain loop", 2),
        timing("resnet", "plain loop", 1.5) | {"key": "resnet-memory"},
        timing("resnet", "nbgpu", 3),
        timing("resnet", "nbgpu", 2.2) | {"key": "resnet-again"},
        {"step": "resnet", "who": "nbgpu by host", "error": "WrongResult"},
        {"step": "resnet", "who": "joblib", "note": "stopped after 9 s, at 2 of 150 items"},
    ]
    page = report.markdown(json.loads(write_run(tmp_path / "a.json", records).read_text())["runs"])
    assert [line.partition(" |")[2] for line in page.splitlines() if line.startswith("| ResNet-50")] == [
        " 2 s | **1.50 x**, 3 s | **1.10 x**, 2.2 s | stopped after 9 s, at 2 of 150 items |",
        " fails |  |",
        " 1.5 GiB |  |  |",
    ]


def test_a_report_gives_each_of_the_latest_figures_once(tmp_path):
    earlier = [
        timing("warm", "nbgpu", 9),
        timing("warm", "joblib", 4),
        timing("warm", "dask", 8),
        timing("warm", "dask tuned", 1),
        timing("tiny", "nbgpu", 3),
        timing("tiny", "nbgpu", 7) | {"key": "tiny-seeded"},
        timing("tiny", "joblib", 5),
        {"step": "tiny", "who": "dask", "error": "no result within 60 s"},
    ]
    later = [timing("warm", "nbgpu", 1, 2, 6)]
    files = write_run(tmp_path / "a.json", earlier), write_run(tmp_path / "b.json", later)
    benchmarks("--report", *files, "--out", tmp_path)
    lines = (tmp_path / "benchmarks.md").read_text("utf-8").splitlines()
    assert [line for line in lines if line.startswith("|")][2:] == [
        "| Warm map of 2 items | 2 s (1 to 6; 3) | 4 s |  | 8 s |  |",
        "| … the peers tuned |  |  |  | 1 s |  |",
        "| 5,000 tiny items that call NumPy, seed off | 3 s | 5 s |  | fails |  |",
        "| 5,000 tiny items that call NumPy, seeded | 7 s | as above |  | as above |  |",
    ]
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")


def test_a_new_report_keeps_the_hand_written_part_of_the_docs(tmp_path):
    page = tmp_path / "benchmarks.md"
    before = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    page.write_text(before, "utf-8")
    benchmarks("--report", write_run(tmp_path / "a.json", [timing("warm", "nbgpu", 9)]), "--out", tmp_path)
    written, kept = page.read_text("utf-8").split(report.BY_HAND)
    assert "| Warm map of 2 items | 9 s |" in written
    assert "Cold start" not in written
    assert "## Soak" in kept
    assert before.endswith(kept)


@pytest.mark.slow
def test_a_step_over_its_limit_is_recorded_and_the_next_gets_a_new_process(tmp_path, monkeypatch):
    monkeypatch.setitem(steps.STEPS, "idle", steps.Step("claims", limit=0))
    supervisor = Supervisor(tmp_path / "log.txt", small=True, effort=1)
    supervisor.describe_machine([])
    before, started, outcomes = set(psutil.Process().children(recursive=True)), set(), {}
    for record in supervisor.run("nbgpu", [("idle", "nbgpu"), ("warm", "nbgpu")], repeat_cold=False):
        started |= set(psutil.Process().children(recursive=True)) - before
        outcomes[record["step"]] = record.get("error") or len(record["samples"]) > 0
    assert outcomes == {"cold": True, "idle": "no result within 0 s", "warm": True}
    assert len(started) >= 3
    assert [each for each in started if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
