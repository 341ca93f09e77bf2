"""`%gpu_pool check` and `python -m nbgpu`, with real workers. Faults are put into the check's own process."""

import os
import re
import subprocess
import sys

import psutil
import pytest

from nbgpu._backends.local import boot
from nbgpu._check import runner
from tests.kernel import IMPORT_FAKE_NVML, ROOT, is_running, wait_until
from tests.stories import inside

ON_ANY_MACHINE = ["shared memory", "collective", "interrupt", "replacement"]
ON_THE_CPU = ["find the GPUs", "start the workers", *ON_ANY_MACHINE]
IMPORTS = "import dataclasses, os, time\nfrom nbgpu._check import child, steps"


def verdicts(report):
    return {name: verdict for verdict, name in re.findall(r"^(\w+) +(.+?) \([\d.]+ s\)", report, re.M)}


def below(report, step):
    """The indented lines under a step's own."""
    return re.search(rf"^\w+ +{step} \(.*\n((?: +.*\n)*)", report, re.M)[1]


def run_module(**env):
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": "-1", **env}
    return subprocess.run([sys.executable, "-m", "nbgpu"], cwd=ROOT, env=env, capture_output=True, text=True)


@pytest.fixture
def check_with(monkeypatch, capsys):
    """Runs the check, with some code first in its process. Gives whether it has passed, and the report."""

    def check(code):
        def command(function, *args):
            return [sys.executable, "-c", f"{IMPORTS}\n{code}\nchild.main(*{args!r})"]

        monkeypatch.setattr(boot, "command", command)
        return runner.check(), capsys.readouterr().out

    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    return check


def test_without_a_gpu_it_passes_and_shows_only_listed_variables():
    done = run_module(NBGPU_TRANSFER="stream", NBGPU_NODE_ADDRESS="unlisted", NCCL_P2P_DISABLE="1")
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    assert verdicts(done.stdout) == dict.fromkeys(ON_THE_CPU, "ok")
    assert "NBGPU_TRANSFER=stream" in done.stdout and "NCCL_P2P_DISABLE=1" in done.stdout
    assert "unlisted" not in done.stdout
    assert "plain bytes" in done.stdout and "gloo, 2 ranks" in done.stdout


def test_workers_that_cannot_start_end_it_with_the_cause_and_a_failing_status():
    done = run_module(NBGPU_START="fork")
    assert done.returncode == 1
    assert verdicts(done.stdout) == {"find the GPUs": "ok", "start the workers": "FAILED"}
    assert "Set it to 'spawn', or unset it" in below(done.stdout, "start the workers")
    assert "Correct the setting" in below(done.stdout, "start the workers")
    assert "1 of 2 steps failed. The rest could not run." in done.stdout


def test_the_magic_leaves_the_notebook_and_its_pool_as_they_were(new_notebook):
    notebook = new_notebook(CUDA_VISIBLE_DEVICES="-1")
    notebook.run(f"{inside.POOLS_WITHOUT_TORCH}import nbgpu, random, sys\n%gpu_pool -n 1")
    notebook.run("%%gpu_all\nkept = 7")
    notebook.run("before = nbgpu.map(abs, [-1])\nstate = random.getstate()")
    family = set(notebook.descendants())
    cell = notebook.run("%gpu_pool check")
    assert (verdicts(cell.stdout), cell.stderr) == (dict.fromkeys(ON_THE_CPU, "ok"), "")
    assert notebook.value("nbgpu.last() is before, random.getstate() == state") == (True, True)
    assert notebook.value("'torch' in sys.modules") is False
    assert set(notebook.descendants()) == family
    assert notebook.value("list(nbgpu.map(lambda _: kept, [0]))") == [7]


@pytest.mark.parametrize("end", ["interrupt", pytest.param("kill", marks=pytest.mark.slow)])
def test_nothing_of_it_outlives_the_cell(new_notebook, end):
    notebook = new_notebook(CUDA_VISIBLE_DEVICES="-1")
    notebook.run(f"""%gpu_pool stop
import sys
from nbgpu._backends.local import boot
code = {IMPORTS!r} + "\\nsteps.Machine._share_memory = lambda self: time.sleep(600)\\nchild.main(*%r)"
boot.command = lambda function, *args: [sys.executable, "-c", code % (args,)]""")
    cell = notebook.start("%gpu_pool check")
    notebook.wait_for(lambda: "start the workers" in cell.stdout)
    family = notebook.descendants()
    assert len(family) >= 3
    if end == "kill":
        notebook.process.kill()
    else:
        notebook.interrupt()
        assert notebook.finish(cell).error == "KeyboardInterrupt"
    wait_until(lambda: not any(map(is_running, family)))


@pytest.mark.slow
def test_a_step_that_hangs_or_crashes_does_not_stop_the_others(check_with):
    before = set(psutil.Process().children())
    passed, report = check_with("""
steps.COLLECTIVE = dataclasses.replace(steps.COLLECTIVE, seconds=0.5)
steps.Machine._sum_ranks = lambda self: time.sleep(600)
steps.Machine._interrupt = lambda self: (print("last words", flush=True), os._exit(3))""")
    assert not passed and set(psutil.Process().children()) <= before
    assert verdicts(report) == dict.fromkeys(ON_THE_CPU, "ok") | {
        "collective": "FAILED",
        "interrupt": "FAILED",
    }
    assert report.count("start the workers") == 1 and "2 of 6 steps failed.\n" in report
    assert re.search("had not ended after 0.5 s.\n +fix: .*NCCL_P2P_DISABLE=1", below(report, "collective"))
    assert "exited with code 3. Its last output: last words" in below(report, "interrupt")


@pytest.mark.skipif(sys.platform != "linux", reason="needs shared memory")
def test_it_finds_a_route_that_gives_zeros_and_shows_warnings_and_errors_without_secrets(
    check_with, monkeypatch
):
    monkeypatch.setenv("HF_TOKEN", "opensesame")
    passed, report = check_with("""
import nbgpu, warnings
from nbgpu._devices import host
host.copy = lambda *places: None
def warning(self):
    warnings.warn("so data goes through the host", nbgpu.Warning)
    warnings.warn("a library's own")
    return ""
def error(self):
    raise RuntimeError(f"device(s) is/are busy or unavailable: {os.environ['HF_TOKEN']}")
steps.Machine._sum_ranks, steps.Machine._interrupt = warning, error""")
    assert not passed
    assert [verdicts(report)[name] for name in ON_ANY_MACHINE] == ["FAILED", "warning", "FAILED", "ok"]
    assert all(f"Wrong values arrived at worker {each}." in report for each in (0, 1))
    assert "NBGPU_TRANSFER=stream" in below(report, "shared memory")
    assert below(report, "collective").strip() == "warning: so data goes through the host"
    assert re.search("unavailable: <secret>\n +fix: .*exclusive-process", below(report, "interrupt"))


@pytest.mark.slow
def test_it_lists_each_gpu_and_says_when_torch_cannot_use_them(check_with, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a2000000,GPU-a0000000")
    passed, report = check_with(f"""{IMPORT_FAKE_NVML}
cards = fake_nvml.install(3)
cards[0].compute_mode, cards[0].processes[1] = 3, 2**32""")
    assert not passed and "a2000000" not in report and "driver 555.42" in report
    assert [line.strip() for line in below(report, "find the GPUs").splitlines()] == [
        "GPU 0: Fake GPU, 16.0 GiB, 16.0 GiB free",
        "GPU 1: Fake GPU, 16.0 GiB, 12.0 GiB free, exclusive-process mode",
    ]
    for step in ("compute on", "host route from", "default route from"):
        for gpu in (0, 1):
            assert re.search("torch finds no GPU.*\n +fix: .*nvidia-smi", below(report, f"{step} GPU {gpu}"))
    assert [verdicts(report)[name] for name in ("shared memory", "interrupt", "replacement")] == ["ok"] * 3


@pytest.mark.slow
def test_it_sends_from_each_gpu_to_each_by_both_routes_and_names_the_pair_at_fault(check_with, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a0000000,GPU-a1000000")
    monkeypatch.delenv("NBGPU_TRANSFER", raising=False)
    _, report = check_with(f"""{IMPORT_FAKE_NVML}
import nbgpu, torch
from nbgpu import _devices as devices
from nbgpu._check import tasks
fake_nvml.install(2)
selected = []
devices.is_available, devices.select = lambda: True, selected.append
devices.torch_device = lambda index: torch.device("cpu")
def answer(tensors, *rest, answer=tasks.answer):
    if selected == [0, 1, 0] and nbgpu.worker().gpu == 1 and not os.environ["NBGPU_TRANSFER"]:
        tensors[-1][-1] = 0
    return answer(tensors, *rest)
on_each = steps.Machine._on_each
steps.Machine._on_each = lambda self, function, *args, **options: on_each(
    self, answer if function is tasks.answer else function, *args, **options
)""")
    routes = [f"{route} route from GPU {gpu}" for route in ("host", "default") for gpu in (0, 1)]
    assert [verdicts(report)[name] for name in routes] == ["ok", "ok", "FAILED", "ok"], report
    assert re.search("host route from GPU 1 .*: to GPU 0, 1 and back; through the host", report)
    assert [line.strip() for line in below(report, routes[2]).splitlines()] == [
        "cause: Wrong values arrived at GPU 1.",
        "fix: If the host route works, set NBGPU_TRANSFER=host.",
    ]


@pytest.mark.gpu
def test_a_real_gpu_passes_every_step_and_the_notebook_never_starts_cuda(new_notebook):
    notebook = new_notebook(NBGPU_TRANSFER=None)
    report = notebook.run("%gpu_pool check").stdout
    print(report)
    steps = [*ON_THE_CPU, "compute on GPU 0", "host route from GPU 0", "default route from GPU 0"]
    assert {name: verdicts(report).get(name) for name in steps} == dict.fromkeys(steps, "ok"), report
    assert "FAILED" not in report and "nccl" in report and not re.search("GPU-[0-9a-f]", report)
    assert re.search("host route from GPU 0.*through the host", report)
    assert re.search("default route from GPU 0.*by CUDA IPC", report)
    notebook.run("from nbgpu._devices.cuda import driver")
    assert notebook.value("driver.devices_in_use()") is None
