"""Says why an actor could not start, or was lost, as the exit of its workers."""

import sys

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import nbgpu
from nbgpu._workers.interface import Exit

_NODE_PATIENCE = 25
_RESTART = "Restart the pool (%gpu_pool restart)"

DISCONNECTED = Exit(f"could not go on: the connection to Ray was closed. {_RESTART}", is_final=True)


def mismatch(python: str, version: str, address: str) -> Exit | None:
    if (python, version) == (_python(), nbgpu.__version__):
        return None
    cause = f"could not start: node {address} has Python {python} and nbgpu {version}. {_install()}"
    return Exit(cause, is_final=True)


def failed_start(error: BaseException) -> Exit:
    text = str(error)
    if "No module named 'nbgpu" in text:
        return Exit(
            f"could not start: its node lacks nbgpu, or has another version. {_install()}", is_final=True
        )
    # Its node may just have gone, so another try is worth it.
    return Exit(f"could not start: Ray could not run its actor. {_install()}", output=text)


def no_room(resource: str) -> Exit:
    cause = (
        f"could not start: the Ray cluster has no free {resource} for it, perhaps because a node was lost. "
        f"{_RESTART} to go on with what there is"
    )
    return Exit(cause, node_lost=True, is_final=True)


def lost(error: BaseException, address: str, node: str) -> Exit:
    """Where the node lives, the item may be to blame: Ray kills actors when memory runs out."""
    if _answers(node):
        return Exit(f"was lost with its Ray actor on {address}", output=str(error))
    return Exit(f"was lost with its node {address}", node_lost=True)


def _answers(node: str) -> bool:
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    try:
        question = ray.remote(lambda: None).options(num_cpus=0, max_retries=0, scheduling_strategy=there)
        ray.get(question.remote(), timeout=_NODE_PATIENCE)
    except Exception:
        return False
    return True


def _python() -> str:
    return "{}.{}".format(*sys.version_info)


def _install() -> str:
    return f"Every node needs Python {_python()} and nbgpu {nbgpu.__version__}, as the notebook has"
