import importlib.util
import json
import subprocess
import sys

import psutil
import pytest

from benchmarks import steps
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


def test_a_report_judges_the_latest_figures_against_the_fastest_untuned_peer(tmp_path):
    earlier = [
        timing("warm", "nbgpu", 9),
        timing("warm", "joblib", 4),
        timing("warm", "dask", 8),
        timing("warm", "dask tuned", 1),
        timing("tiny", "nbgpu", 3),
        timing("tiny", "joblib", 2),
        {"step": "tiny", "who": "dask", "error": "no result within 60 s"},
    ]
    later = [timing("warm", "nbgpu", 1, 2, 6)]
    files = write_run(tmp_path / "a.json", earlier), write_run(tmp_path / "b.json", later)
    benchmarks("--report", *files, "--out", tmp_path)
    lines = (tmp_path / "benchmarks.md").read_text("utf-8").splitlines()
    assert "| Warm map of 2 items | 2 s (1 to 6; 3) | the fastest peer: 4 s | 0.5 | ≤ 0.5 | met |" in lines
    assert "| 5,000 tiny items, seed off | 3 s | the fastest peer: 2 s | 1.5 | ≤ 1 | **missed** |" in lines
    assert "| 5,000 tiny items, seed off | 3 s | 2 s |  | fails |" in lines
    assert (tmp_path / "benchmarks.png").read_bytes().startswith(b"\x89PNG")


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
