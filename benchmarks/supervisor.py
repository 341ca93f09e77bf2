"""Runs each contestant in a process of its own, under time limits, and leaves nothing of it behind."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.contestants import THREAD_VARIABLES
from benchmarks.steps import STEPS

ROOT = Path(__file__).resolve().parent.parent
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # Some imports would ask the hub.
_SHARED_MEMORY = "/dev/shm"
_TO_EXIT = 8  # seconds
_COLD_STARTS = 14  # seconds for them all


class Supervisor:
    def __init__(self, log, *, small, effort):
        self._log = log
        self._settings = {"small": small, "effort": effort, "device": "cpu", "cores": os.cpu_count()}

    def describe_machine(self, peers, libraries=()):
        settings = {"contestant": None, "peers": peers, "libraries": libraries}
        for message in self._session(settings, limit=180):
            if "error" in message:
                sys.exit(f"Could not look at this machine: {message['error']}. See {self._log}.")
            found = message
        machine = found["machine"]
        self._settings |= {"cores": machine["cores"], "device": "cuda" if machine["gpu"] else "cpu"}
        return found

    def run(self, contestant, jobs, *, repeat_cold):
        """Yields each record. After a failure, a new process takes over the jobs that are left."""
        cold, budget = [], _COLD_STARTS * self._settings["effort"]
        repeat_cold = repeat_cold and not self._settings["small"]
        while not cold or jobs or (repeat_cold and sum(cold) + cold[-1] <= budget):
            step, who, jobs = "cold", contestant, list(jobs)
            for message in self._session({"contestant": contestant, "jobs": jobs}, STEPS["cold"].limit):
                if "begin" in message:
                    step, who = jobs.pop(0)
                    continue
                if message.get("key") == "cold":
                    message["samples"] = cold = cold + message["samples"]
                yield {"step": step, "who": who, **message}
                if "error" in message and step == "cold":
                    yield from ({"step": s, "who": w, "error": "it did not start"} for s, w in jobs)
                    return

    def run_loops(self, contestant, jobs):
        """As `run`, in a process without a cold start, whose workers would hold GPU memory."""
        jobs = list(jobs)
        while jobs:
            job = None
            settings = {"contestant": contestant, "jobs": jobs, "loops": True}
            for message in self._session(settings, STEPS["cold"].limit):
                if "begin" in message:
                    job = jobs.pop(0)
                elif job:
                    yield {"step": job[0], "who": job[1], **message}
            if not job:
                yield from ({"step": s, "who": w, "error": "it did not start"} for s, w in jobs)
                return

    def _session(self, settings, limit):
        with contextlib.ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=_fast_folder()))
            journal = stack.enter_context(open(folder / "journal", "w+"))
            log = stack.enter_context(open(self._log, "a", buffering=1))
            log.write(f"=== {settings['contestant'] or 'the machine'}\n")
            settings = {**self._settings, **settings, "journal": journal.name, "scratch": scratch}
            process = psutil.Popen(
                [sys.executable, "-c", "import benchmarks.session as _s; _s.main()", json.dumps(settings)],
                env=self._environment(folder, scratch),
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            family = {process}
            stack.callback(_end, process, family)
            yield from self._follow(process, family, journal, limit)

    def _follow(self, process, family, journal, limit):
        began, line, patience = time.monotonic(), "", max(1, self._settings["effort"])
        while True:
            code = process.poll()  # before reading, so that its last words are not missed
            line += journal.readline()
            if line.endswith("\n"):
                message, line = json.loads(line), ""
                if "ended" in message:
                    _add_children(process, family)
                    with contextlib.suppress(psutil.TimeoutExpired):
                        process.wait(_TO_EXIT)
                    return
                if "begin" in message:
                    began, limit = time.monotonic(), STEPS[message["begin"][0]].limit
                yield message
            elif code is not None:
                yield {"error": f"its process ended with code {code}"}
                return
            elif time.monotonic() - began > limit * patience:
                if hasattr(signal, "SIGUSR1"):
                    process.send_signal(signal.SIGUSR1)
                    time.sleep(0.2)
                yield {"error": f"no result within {limit * patience:g} s"}
                return
            else:
                _add_children(process, family)
                time.sleep(0.25)

    def _environment(self, folder, scratch):
        env = {name: value for name, value in os.environ.items() if name not in THREAD_VARIABLES}
        paths = [os.path.abspath(path) for path in env.get("PYTHONPATH", "").split(os.pathsep) if path]
        return env | {
            "PYTHONPATH": os.pathsep.join([str(ROOT), *paths]),
            "CUDA_VISIBLE_DEVICES": env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            "BENCHMARK_DEVICE": self._settings["device"],
            **OFFLINE,
            "TMPDIR": str(folder),
            "IPYTHONDIR": str(folder / "ipython"),
            "JOBLIB_TEMP_FOLDER": scratch,
        }


def _fast_folder():
    """For memory-mapped files, as joblib would choose by itself."""
    is_roomy = os.path.isdir(_SHARED_MEMORY) and shutil.disk_usage(_SHARED_MEMORY).free > 2e9
    return _SHARED_MEMORY if is_roomy else None


def _add_children(process, family):
    """They are noted while it lives: some peers' workers outlive it, and can then no longer be found."""
    with contextlib.suppress(psutil.NoSuchProcess):
        family.update(process.children(recursive=True))


def _end(process, family):
    _add_children(process, family)
    for member in [process, *family]:
        with contextlib.suppress(psutil.NoSuchProcess):  # psutil makes sure that the id has not been reused
            member.kill()
    deadline = time.monotonic() + _TO_EXIT
    while any(map(_is_alive, family)) and time.monotonic() < deadline:  # They hold GPU memory until then.
        time.sleep(0.05)
    process.wait()


def _is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
