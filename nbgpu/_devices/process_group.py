"""Makes a worker a rank of `torch.distributed`, for %%gpu_all --distributed.

The notebook has the first rank call `open_rendezvous`, and then has every rank call `join`
with its address. The group lasts until a member dies or another group is formed.

Between such cells the worker also runs items of maps. Those work alone, and a library that saw the group
would wait for the other ranks. So `act_as_rank` hides the group from them, and shows it again afterwards.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Callable, Collection, Sequence
from typing import Any

from nbgpu._devices.cuda.inventory import Gpu
from nbgpu._util.libraries import private, unsupported

LOOPBACK = "127.0.0.1"

SHARED_STATES: dict[str, Callable[[Any], Any]] = {}
"""For each library that remembers its place in a group: installs such a state, and gives the one before.
None stands for a fresh one."""

RANK_LISTENERS: list[Callable[[int], None]] = []
"""Each tells a library the rank that this process now acts as."""

_READ_ONCE = ("NCCL_", "TORCH_NCCL_")

_name: str | None = None
_members: Sequence[int] = ()  # the workers in it
_variables: dict[str, str] = {}  # those that make it a rank
_store: Any = None
_is_rank = True
_other_role: dict[str, Any] = {}  # its state as a rank while it works alone, or the reverse


def act_as_rank(is_rank: bool) -> tuple[str, ...]:
    """Show or hide the worker's group. Returns the names of the environment variables to hide with it."""
    global _is_rank, _other_role
    if _name is not None and is_rank != _is_rank:
        _is_rank, _other_role = is_rank, _swap_state(_other_role)
        _announce_rank(int(_variables["RANK"]) if is_rank else 0)
    return () if _is_rank else tuple(_variables)


def _swap_state(state: dict[str, Any]) -> dict[str, Any]:
    """Install a default group and the libraries' states, and return those that were installed before."""
    world = private(sys.modules["torch.distributed"], "distributed_c10d._world")
    former, group = {"group": world.default_pg}, state.get("group")
    world.default_pg = group if group in world.pg_map else None  # It may have been destroyed meanwhile.
    return former | {library: swap(state.get(library)) for library, swap in SHARED_STATES.items()}


def _announce_rank(rank: int) -> None:
    for listener in RANK_LISTENERS:
        listener(rank)


def name() -> str | None:
    """The name of the process group that this worker is in, if any."""
    distributed = sys.modules.get("torch.distributed")
    return _name if _name and distributed and distributed.is_initialized() else None


def rank_and_size() -> tuple[int, int] | None:
    """This worker's rank and its group's size, or None where it works alone."""
    return (int(_variables["RANK"]), int(_variables["WORLD_SIZE"])) if name() else None


def library_for(gpus: Sequence[Gpu | None]) -> str:
    """The collectives' library for ranks on these GPUs. NCCL needs a whole one for each, and no MIG slice."""
    whole = {gpu for gpu in gpus if gpu is not None and not gpu.uuid.startswith("MIG-")}
    return "nccl" if len(whole) == len(gpus) else "gloo"


def variables_read_once(library: str) -> dict[str, str]:
    """This process's variables that the library reads at its first use, and never again."""
    prefixes = _READ_ONCE if library == "nccl" else ()
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}


def open_rendezvous(on_one_machine: bool) -> tuple[str, int]:
    """Open the rendezvous, and return its address and port.

    The system picks the port and it stays open, so no other notebook gets it.
    """
    global _store
    address = LOOPBACK if on_one_machine else os.environ["NBGPU_NODE_ADDRESS"]
    listener = socket.create_server((address, 0))
    port = listener.getsockname()[1]
    _store = _open_store(address, port, is_master=True, master_listen_fd=listener.detach())
    return address, port


def join(group: str, rendezvous: tuple[str, int], backend: str, rank: int, members: Sequence[int]) -> None:
    """Leave any earlier group, and become that rank of the group named `group`.

    `members` are the workers in it, in the order of their ranks.
    """
    import torch.distributed as distributed

    global _name, _members, _is_rank, _other_role
    (address, port), ranks = rendezvous, len(members)
    leave(_members)
    _destroy(distributed)  # one that the user's code has made
    _is_rank, _other_role = True, _swap_state({})  # A library would go on believing that it is alone.
    _name, _members = group, members
    numbers = {"RANK": rank, "GROUP_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    variables = {**numbers, "MASTER_ADDR": address, "MASTER_PORT": port}
    _variables.update({key: str(value) for key, value in variables.items()})
    os.environ.update(_variables)
    _announce_rank(rank)
    if address == LOOPBACK:
        for key, value in loopback_variables().items():
            os.environ.setdefault(key, value)
    store = _store if rank == 0 else _open_store(address, port)
    if not distributed.is_nccl_available():  # as in torch's builds for Windows
        backend = "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=ranks)


def leave(workers: Collection[int]) -> None:
    """Destroy this worker's group if any of these workers, which have left it, was a member.

    In what is left of a group, a collective would hang, and NCCL prints a stack trace every second.
    """
    global _name, _members
    if set(workers).isdisjoint(_members):
        return
    act_as_rank(True)
    with contextlib.suppress(Exception):  # The worker is of use without a group, and `join` tries again.
        _destroy(sys.modules["torch.distributed"])
    act_as_rank(False)
    _name, _members = None, ()


def loopback_variables() -> dict[str, str]:
    """The variables that keep gloo and NCCL from listening on the machine's public address."""
    interface = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface} if interface else {}


def keep_rendezvous_local(torch: Any) -> None:
    """Have a rendezvous at a loopback address listen only there. torch's listens on every interface."""
    rendezvous = sys.modules.get("torch.distributed.rendezvous")
    if rendezvous is None:
        if torch.distributed.is_available():
            raise unsupported("torch", "it has no `torch.distributed.rendezvous`")
        return
    usual = private(rendezvous, "TCPStore")

    def store(*args: Any, **options: Any) -> Any:
        given = dict(zip(("host_name", "port", "world_size", "is_master"), args, strict=False)) | options
        if given.get("is_master") and given.get("host_name") in (LOOPBACK, "localhost"):
            with contextlib.suppress(OSError):  # The port is taken, perhaps by a store that torch will reuse.
                listener = socket.create_server((LOOPBACK, given["port"]))
                options |= {"master_listen_fd": listener.detach(), "use_libuv": False}
        return usual(*args, **options)

    vars(rendezvous)["TCPStore"] = store


def _open_store(address: str, port: int, **options: Any) -> Any:
    from torch._C._distributed_c10d import TCPStore

    return TCPStore(address, port, wait_for_workers=False, use_libuv=False, **options)


def _destroy(distributed: Any) -> None:
    if not distributed.is_initialized():
        return
    # NCCL's orderly shutdown would wait for ranks that are gone.
    abort = getattr(distributed.distributed_c10d, "_abort_process_group", None)
    if abort and distributed.get_backend() == "nccl":
        abort()
    else:
        distributed.destroy_process_group()
