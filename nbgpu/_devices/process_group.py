"""Makes `torch.distributed` ready in a worker. One rank opens the rendezvous, and then all join it."""

import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

LOOPBACK = "127.0.0.1"

_name: str | None = None
_store: Any = None


def name() -> str | None:
    """The name of the process group that this worker is in, if any."""
    distributed = sys.modules.get("torch.distributed")
    return _name if _name and distributed and distributed.is_initialized() else None


def library_for(gpus: Sequence[object]) -> str:
    """The collectives' library for ranks on these GPUs. NCCL refuses two ranks on one, and the CPU (None)."""
    return "nccl" if None not in gpus and len(set(gpus)) == len(gpus) else "gloo"


def host(on_one_machine: bool) -> tuple[str, int]:
    """Open the rendezvous. The system picks the port and it stays open, so no other notebook gets it."""
    global _store
    address = LOOPBACK if on_one_machine else os.environ["NBGPU_NODE_ADDRESS"]
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    _store = _open_store(address, port, is_master=True, master_listen_fd=listener.detach())
    return address, port


def join(group: str, rendezvous: tuple[str, int], backend: str, rank: int, ranks: int) -> None:
    import torch.distributed as distributed

    global _name
    address, port = rendezvous
    if distributed.is_initialized():
        _leave(distributed)
    numbers = {"RANK": rank, "GROUP_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    variables = {**numbers, "MASTER_ADDR": address, "MASTER_PORT": port}
    os.environ.update({key: str(value) for key, value in variables.items()})
    if address == LOOPBACK:
        for key, value in loopback_variables().items():
            os.environ.setdefault(key, value)
    store = _store if rank == 0 else _open_store(address, port)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    _name = group


def loopback_variables() -> dict[str, str]:
    """The variables that keep gloo and NCCL from listening on the machine's public address."""
    interface = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface} if interface else {}


def _open_store(address: str, port: int, **options: Any) -> Any:
    from torch._C._distributed_c10d import TCPStore

    return TCPStore(address, port, wait_for_workers=False, use_libuv=False, **options)


def _leave(distributed: Any) -> None:
    # NCCL's orderly shutdown would wait for ranks that are gone.
    abort = getattr(distributed.distributed_c10d, "_abort_process_group", None)
    if abort and distributed.get_backend() == "nccl":
        abort()
    else:
        distributed.destroy_process_group()
