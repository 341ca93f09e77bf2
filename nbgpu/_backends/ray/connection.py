"""The notebook's one connection to Ray: the user's own, or one that lasts while a pool needs it."""

import contextlib
import json
import logging
import socket
import subprocess
import sys
import threading
from urllib.parse import urlsplit

import ray
import ray.util.client

from nbgpu._util.errors import Error, OptionError

_TIMEOUT = 22
_ADVICE = "Start one with `ray start --head`, or give its address as HOST:PORT or ray://HOST:PORT."

# Where no cluster answers, `ray.init` retries for minutes and cannot be stopped, so a process tries first.
_PROBE = """
import sys
sys.path[:] = filter(None, sys.path)  # the working directory may hold a random.py
import json, os, ray
try:
    ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
    answer = [node["NodeID"] for node in ray.nodes()]
    ray.shutdown()
except Exception as error:
    answer = f"{type(error).__name__}: {error}"
print("\\nnbgpu:" + json.dumps(answer), flush=True)
os._exit(0)
"""

_lock = threading.RLock()
_holders: set["RayConnection"] = set()
_own_session: object = None  # set while the connection is nbgpu's to close
_checked: tuple[str, object] | None = None  # an address that is known to lead to that session


class RayConnection:
    """One pool's share in the connection. The last one to close disconnects, if nbgpu had connected."""

    def __init__(self, address: str) -> None:
        global _own_session, _checked
        with _lock:
            if not ray.is_initialized():
                _probe(address)
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                _own_session = _session()
            elif address != "auto" and _checked != (address, _session()):
                _check_same_cluster(address)
            self._session = _session()
            _checked = address, self._session
            _holders.add(self)

    @property
    def is_open(self) -> bool:
        """Whether Ray is connected. After the user's `ray.shutdown()`, any call would start a cluster."""
        return self in _holders and _session() == self._session

    def close(self) -> None:
        global _own_session
        with _lock:
            _holders.discard(self)
            if _own_session is not None and not any(holder.is_open for holder in _holders):
                if _session() == _own_session:
                    ray.shutdown()
                _own_session = None


def _session() -> object:
    """A value that tells the present connection to Ray from any other, or None without one."""
    if (client := ray.util.client.ray.get_context().client_worker) is not None:
        return client  # Through Ray Client, each question below would cross the network.
    with contextlib.suppress(AssertionError, AttributeError):  # another thread is closing it
        if ray.is_initialized():
            context = ray.get_runtime_context()
            return context.get_job_id(), context.namespace
    return None


def _check_same_cluster(address: str) -> None:
    if _probe(address).isdisjoint(node["NodeID"] for node in ray.nodes()):
        raise OptionError(
            f"This notebook is connected to another Ray cluster than the one at {address}, and can use only "
            "one. Stop its pools (%gpu_pool stop), or call ray.shutdown() if you made that connection."
        )


def _probe(address: str) -> set[str]:
    """Connect in a separate process, and return the ids of the cluster's nodes."""
    if address != "auto":
        _check_reachable(address)
    where = "on this machine" if address == "auto" else f"at {address}"
    command = [sys.executable, "-c", _PROBE, address]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_TIMEOUT
        )
    except subprocess.TimeoutExpired:
        raise Error(f"No Ray cluster {where} answered within {_TIMEOUT} s. {_ADVICE}") from None
    _, found, text = done.stdout.rpartition("\nnbgpu:")
    answer = json.loads(text.partition("\n")[0]) if found else done.stderr[-1000:]
    if isinstance(answer, list):
        return set(answer)
    if "Could not find any running Ray" in answer:
        raise Error(f"No Ray cluster is running {where}. {_ADVICE}")
    raise Error(f"Cannot join the Ray cluster {where}. Ray says:\n{answer.strip()}")


def _check_reachable(address: str) -> None:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise OptionError(f"ray must be 'auto', HOST:PORT or ray://HOST:PORT, not {address!r}.")
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError as error:
        raise Error(f"There is no Ray cluster at {address}: {error.strerror or error}. {_ADVICE}") from None
