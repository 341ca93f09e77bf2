"""Lightning. Its `Trainer` and `Fabric` are to take the workers of a process group for their devices.

In a notebook Lightning forks its ranks, which CUDA forbids, or refuses. Under `%%gpu_all --distributed` the
ranks are running already. So a worker wraps the step in which Lightning chooses its devices, and tells it so.

Its loggers number their folders, each by those that are there. Items that run side by side must not get one
number, and a loop's passes must get the plain loop's.
"""

import contextlib
import functools
import importlib
import os
import re
import sys
from types import ModuleType
from typing import Any

from nbgpu._devices import process_group
from nbgpu._files import accesses
from nbgpu._files.library_files import OWNERS
from nbgpu._util.errors import Error
from nbgpu._util.libraries import in_worker, private

# The modules whose class turns the arguments into a strategy, with that class and its copy of Fabric.
_CONNECTORS = {
    "lightning.pytorch.trainer.connectors.accelerator_connector": (
        "_AcceleratorConnector",
        "lightning.fabric",
    ),
    "pytorch_lightning.trainer.connectors.accelerator_connector": (
        "_AcceleratorConnector",
        "lightning_fabric",
    ),
    "lightning.fabric.connector": ("_Connector", "lightning.fabric"),
    "lightning_fabric.connector": ("_Connector", "lightning_fabric"),
}
_STARTS_PROCESSES = re.compile(r"^ddp_(notebook|fork|spawn)")


def _adapt(module: ModuleType) -> None:
    name, fabric = _CONNECTORS[module.__name__]
    kind, is_interactive = getattr(module, name), module._IS_INTERACTIVE
    usual = kind._set_parallel_devices_and_init_accelerator

    def set_devices(connector: Any) -> None:
        # Lightning refuses "ddp" in a kernel, as it has no script to start the ranks from. These are running.
        vars(module)["_IS_INTERACTIVE"] = is_interactive and "LOCAL_RANK" not in os.environ
        place = process_group.rank_and_size()
        if place is None or not _wants_ranks(connector):
            return usual(connector)  # type: ignore[no-any-return]
        per_node = _ranks_per_node(connector._devices_flag, connector._num_nodes_flag, place[1])
        connector._devices_flag = 1
        usual(connector)
        # A rank takes the entry at its local rank, and a worker's own GPU is the only one that it sees.
        connector._parallel_devices = connector._parallel_devices[:1] * per_node
        connector._cluster_environment_flag = _environment(fabric)(place, per_node)
        _use_running_ranks(connector)

    kind._set_parallel_devices_and_init_accelerator = set_devices


def _wants_ranks(connector: Any) -> bool:
    """Whether the arguments ask for several processes, and leave it open where those come from."""
    strategy, environment = connector._strategy_flag, connector._cluster_environment_flag
    if environment is not None and type(environment).__module__ != __name__:
        return False
    if strategy == "auto":
        devices = connector._devices_flag
        return connector._num_nodes_flag > 1 or (devices != "auto" and _count(devices) != 1)
    if isinstance(strategy, str):
        return strategy != "dp" and not strategy.startswith("single_")
    return hasattr(strategy, "num_nodes")


def _count(devices: Any) -> int | None:
    """How many devices Lightning's argument asks for. None stands for all."""
    if isinstance(devices, str) and "," in devices:
        return len([each for each in devices.split(",") if each.strip()])
    if isinstance(devices, str | int):
        return None if str(devices).strip() in ("auto", "-1") else int(devices)
    return len(devices)


def _ranks_per_node(devices: Any, nodes: int, size: int) -> int:
    count = _count(devices) or max(size // nodes, 1)
    if count * nodes != size:
        raise Error(
            f"Lightning was given devices={devices!r} and num_nodes={nodes}, but the group's size is {size}, "
            "and each of its workers is one device. Leave both out, or choose the workers with --on."
        )
    return count


def _use_running_ranks(connector: Any) -> None:
    """Turn a strategy that would fork or spawn its ranks into plain "ddp"."""
    strategy = connector._strategy_flag
    if isinstance(strategy, str):
        connector._strategy_flag = _STARTS_PROCESSES.sub("ddp", strategy)
    elif hasattr(strategy, "_start_method"):
        strategy._start_method = "popen"


@functools.cache
def _environment(fabric: str) -> Any:
    """The class that tells a strategy its rank. Each of Lightning's packages has its own base for it."""
    base: Any = importlib.import_module(f"{fabric}.plugins.environments").LightningEnvironment

    class WorkerEnvironment(base):  # type: ignore[misc]
        creates_processes_externally = True

        def __init__(self, place: tuple[int, int], per_node: int) -> None:
            super().__init__()
            self._place = place
            self._node, self._local = divmod(place[0], per_node)

        def node_rank(self) -> int:
            return self._node

        def local_rank(self) -> int:
            return self._local

        def validate_settings(self, num_devices: int, num_nodes: int) -> None:
            if process_group.rank_and_size() != self._place:  # It would wait for ranks that never come.
                rank, size = self._place
                raise Error(
                    f"This Trainer or Fabric was made as rank {rank} of {size}, which this code is not. "
                    "Use it under %%gpu_all --distributed with the same workers, or make a new one here."
                )

        def teardown(self) -> None:
            """Keep `WORLD_SIZE`, which Lightning would delete. The group outlasts a run."""

    return WorkerEnvironment


def _set_rank(rank: int) -> None:
    """Set the rank by which Lightning decides whether this process logs and saves."""
    if module := sys.modules.get("lightning_utilities.core.rank_zero"):
        module.rank_zero_only.rank = rank


def _number_apart(name: str, module: ModuleType) -> None:
    kind = getattr(module, name)
    usual = private(kind, "_get_next_version")

    def next_version(logger: Any) -> int:
        observer = accesses.current()
        has_name_in_root = "pytorch" in module.__name__ and name == "TensorBoardLogger"
        root = logger.root_dir if has_name_in_root else os.path.join(logger._root_dir, logger.name)
        if observer is None or "://" in root or observer.locked(observer.keep_order_in, root):
            return usual(logger)  # type: ignore[no-any-return]
        version: int = usual(logger)
        while True:
            with contextlib.suppress(FileExistsError):
                os.makedirs(os.path.join(root, f"version_{version}"))
                return version
            version += 1

    kind._get_next_version = next_version


for _package in ("lightning.fabric", "lightning_fabric"):
    in_worker(f"{_package}.loggers.csv_logs")(functools.partial(_number_apart, "CSVLogger"))
for _package in ("lightning.fabric", "lightning_fabric", "lightning.pytorch", "pytorch_lightning"):
    in_worker(f"{_package}.loggers.tensorboard")(functools.partial(_number_apart, "TensorBoardLogger"))
    OWNERS.add(f"{_package}.callbacks.model_checkpoint:__warn_if_dir_not_empty")
process_group.RANK_LISTENERS.append(_set_rank)
for _module in _CONNECTORS:
    in_worker(_module)(_adapt)
