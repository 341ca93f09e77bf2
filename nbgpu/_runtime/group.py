"""Makes `torch.distributed` ready in a worker. One rank opens the rendezvous, and then all join it."""

import os
import socket
import sys
from typing import Any

LOOPBACK = "127.0.0.1"

_name: str | None = None
_store: Any = None


def name() -> str | None:
    """Of the group that this worker is in."""
    distributed = sys.modules.get("torch.distributed")
    return _name if _name and distributed and distributed.is_initialized() else None


def host(on_one_machine: bool) -> tuple[str, int]:
    """The system picks the port and it stays open, so no other notebook can get the same."""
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
    os.environ.update(
        {key: str(value) for key, value in numbers.items()}, MASTER_ADDR=address, MASTER_PORT=str(port)
    )
    if address == LOOPBACK:
        os.environ.update(
            {key: value for key, value in loopback_variables().items() if key not in os.environ}
        )
    store = _store if rank == 0 else _open_store(address, port)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)
    _name = group


def loopback_variables() -> dict[str, str]:
    """Without these, gloo and NCCL listen on the machine's public address."""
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
