"""One contestant's process. It stands for a notebook that has imported torch, and writes a journal."""

import compileall
import contextlib
import faulthandler
import importlib
import json
import os
import platform
import signal
import sys
import traceback
from importlib import metadata

from benchmarks.steps import MODULES, STEPS


def main():
    settings = json.loads(sys.argv[1])
    if hasattr(signal, "SIGUSR1"):
        faulthandler.register(signal.SIGUSR1)  # The log then shows where a step hangs.
    with open(settings["journal"], "a", buffering=1) as journal:

        def send(**message):
            journal.write(json.dumps(message) + "\n")

        if settings["contestant"] is None:
            describe_machine(settings, send)
        else:
            (run_loops if settings.get("loops") else compete)(settings, send)


def run_loops(settings, send):
    from benchmarks.bench import Bench
    from benchmarks.loops import Loops

    bench = Bench(settings, send)
    loops = Loops(bench)
    with _reporting(send):
        for step in _steps(bench, settings["jobs"], send):
            loops.run(step)
    loops.stop()


def compete(settings, send):
    from benchmarks import claims, sweeps, table
    from benchmarks.bench import Bench

    bench = Bench(settings, send)
    with _reporting(send):
        bench.cold_start()
        if settings["jobs"]:
            bench.record("threads", [bench.warm(bench.crew)])
        for step in _steps(bench, settings["jobs"], send):
            module = {"table": table, "sweeps": sweeps}.get(STEPS[step].section, claims)
            getattr(module, step.replace("-", "_"))(bench)
    bench.stop_crews()


def _steps(bench, jobs, send):
    for step, bench.who in jobs:
        send(begin=[step, bench.who])
        print(f"--- {step}: {bench.who}", flush=True)
        yield step


@contextlib.contextmanager
def _reporting(send):
    try:
        yield
    except Exception as error:  # The workers may be in any state now, so the rest gets a new process.
        traceback.print_exc()
        send(error=f"{type(error).__name__}: {error}"[:500])
    send(ended=True)


def describe_machine(settings, send):
    """This also reads the libraries from disk, which the first contestant would otherwise pay for."""
    import psutil
    import torch

    from nbgpu._devices.placement import usable_cores

    # pip has done this for the peers. A checkout may have no bytecode, and would compile at every start.
    compileall.compile_dir(os.path.dirname(sys.modules["nbgpu"].__file__), quiet=2)
    has_gpu = torch.cuda.is_available()
    weights = torch.ones(8, 8, device="cuda" if has_gpu else "cpu", requires_grad=True)
    (weights @ weights).sum().backward()
    torch.optim.Adam([weights]).step()
    installed = []
    for peer in settings["peers"]:
        try:
            importlib.import_module(MODULES[peer])
            installed.append(peer)
        except ImportError:
            traceback.print_exc()
    importlib.import_module("ipykernel.kernelapp")
    versions = {"Python": platform.python_version(), "nbgpu": sys.modules["nbgpu"].__version__}
    versions |= {"torch": torch.__version__} | {
        name: metadata.version(name) for name in ["numpy", *installed]
    }
    for name in settings["libraries"]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    machine = {
        "gpu": torch.cuda.get_device_name() if has_gpu else None,
        "cores": usable_cores(),
        "memory": round(psutil.virtual_memory().total / 2**30),
        "system": platform.system(),
    }
    send(machine=machine, versions=versions)
    send(ended=True)
    os._exit(0)  # Tearing torch down takes a second.
