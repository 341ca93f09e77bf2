"""Code for cells that must reach inside nbgpu: to fake a machine, to shorten a wait, or to cause a fault.

The stories name nothing private, so when a private name changes, only this file and fake_nvml.py follow.
"""

_MODULE = "__import__('importlib').import_module({!r})"


def _set(module, name, code):
    """A line that gives a name in a module another value, and fails if the module lacks that name."""
    return f"getattr({_MODULE.format(module)}, {name!r}); {_MODULE.format(module)}.{name} = {code}"


# A made-up machine


def cores(count):
    return _set("nbgpu._devices.placement", "usable_cores", f"lambda: {count}")


def free_host_memory(size):
    return _set("nbgpu._devices.host_memory", "available", f"lambda: {size}")


def notebook_uses_a_gpu(verdict):
    return _set("nbgpu._devices", "has_context", f"lambda index: {verdict}")


def cgroups_in(folder):
    """Has nbgpu read its container's limits in `folder`, whose file `own` stands for /proc/self/cgroup."""
    return f"""
import pathlib
from nbgpu._util import cgroups
real_cgroups = cgroups._ROOT, cgroups._OWN
cgroups._ROOT = pathlib.Path({str(folder)!r})
cgroups._OWN = cgroups._ROOT / "own"
"""


REAL_CGROUPS = "cgroups._ROOT, cgroups._OWN = real_cgroups"

# For a worker: its current GPU is the number in `sys.chosen`.
CURRENT_GPU_IN_SYS = f"""
import sys
sys.chosen = 0
{_set("nbgpu._devices.cuda.libraries", "current_gpu", "lambda: sys.chosen")}
{_set("nbgpu._devices.cuda.libraries", "select", "lambda index: setattr(sys, 'chosen', index)")}
"""


def host_memory_for_copies(size):
    """The process has `size` bytes of host memory free, less its segments, until `REAL_HOST_MEMORY`."""
    return f"""
from nbgpu._devices import host_memory as _memory
from nbgpu._transfer.memory import payload as _payload, room as _room, segments as _segments
_segments.forget_all()
vars(_memory).setdefault("real", (_memory.available, _room._PATIENCE))
_memory.available = lambda held=_payload.open_segments: {size} - sum(each.size for each in list(held))
_room._PATIENCE = 0.2
"""


REAL_HOST_MEMORY = """
from nbgpu._devices import host_memory as _memory
from nbgpu._transfer.memory import room as _room
_memory.available, _room._PATIENCE = vars(_memory).pop("real", (_memory.available, _room._PATIENCE))
"""


# Shorter waits

# Acts as `%gpu_pool stop` and a new start do, but forks the new workers from the template that is there.
FORGET_WHAT_LASTS = """
__import__("nbgpu").default_pool()._workers._lasting.__init__()
%gpu_pool restart
"""

# The template of later pools does not import torch, which takes most of a start. A worker still can.
POOLS_WITHOUT_TORCH = """
from nbgpu._backends.local import launcher as _backend
_backend.template_modules = lambda usual=_backend.template_modules: usual()[-1:]
_backend.standby.discard()
del _backend
"""


def end_added_workers_after(seconds):
    return _set("nbgpu._engine.autoscaler", "_IDLE", seconds)


def await_killed_workers_for(seconds):
    return _set("nbgpu._engine.engine", "_DYING", seconds)


def kill_stopping_items_after(seconds):
    return _set("nbgpu._engine.stopping", "PATIENCE", seconds)


def slow_hidden_imports(*names):
    """For a worker: these are the modules that libraries import only when they are first used."""
    return _set("nbgpu._worker.warming", "_HIDDEN_IMPORTS", repr(names))


# Faults

FAULT_IN_THE_ENGINE_OF_POOL = "pool._workers.engine()._post(lambda: 1 / 0)"

IPC_GIVES_ZEROS = _set("nbgpu._devices.cuda.ipc_probe", "_read", "lambda driver, address: bytes(2 << 20)")

# Within `with around_each_copy(before, after):`, those two run around each copy of an array to shared memory.
AROUND_EACH_COPY = """
from unittest import mock
from nbgpu._devices import host
def around_each_copy(before, after, copy=host.copy):
    return mock.patch.object(host, "copy", lambda *spans: (before(), copy(*spans), after())[1])
"""


# What users cannot see

# The mocks `exports` and `imports` count the blocks of GPU memory that leave and arrive by CUDA IPC.
COUNT_IPC = """
from unittest import mock
from nbgpu._devices.cuda import memory
exports = mock.patch.object(memory, "export", wraps=memory.export).start()
imports = mock.patch.object(memory, "Import", wraps=memory.Import).start()
"""

CUDA_DRIVER = f"{_MODULE.format('nbgpu._devices.cuda.driver')}.library()"

CACHED_SEGMENT_SIZES = (
    f"[kept.segment.size for kept in {_MODULE.format('nbgpu._transfer.memory.segments')}._kept.values()]"
)

# `quick_call(item, text)` shows what a call would that prints and takes no time, however busy the machine.
QUICK_CALL = """
from nbgpu._display.reporter import Reporter
def quick_call(item, text):
    reporter = Reporter(lambda: None)
    reporter.text(0, item, "stdout", text)
    reporter.refresh()
    reporter.close("done")
"""
