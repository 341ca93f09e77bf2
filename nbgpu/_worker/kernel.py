"""The IPython kernel inside a worker.

It is there so that magics, `!` commands and `get_ipython()` work in items. No client ever connects to it.
"""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from nbgpu._util.libraries import require


@contextlib.contextmanager
def _without_debugpy() -> Iterator[None]:
    """Hide debugpy from ipykernel, which would spend a third of a second on importing it."""
    hide = "debugpy" not in sys.modules
    if hide:
        sys.modules["debugpy"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        if hide:
            del sys.modules["debugpy"]


with _without_debugpy():
    import ipykernel.debugger  # noqa: F401
    import zmq
    from ipykernel.comm import CommManager
    from ipykernel.compiler import XCachingCompiler
    from ipykernel.iostream import IOPubThread
    from ipykernel.kernelapp import IPKernelApp
    from ipykernel.zmqshell import ZMQInteractiveShell
    from IPython.core.history import HistoryManager
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

_HISTORY = {"enabled": False, "hist_file": ":memory:"}


def _skip(*args: Any, **kwargs: Any) -> None:
    pass


class _WorkerApp(IPKernelApp):
    """A kernel that takes nothing from the user's IPython profile, and leaves the process as it is."""

    load_config_file = init_extensions = init_code = _skip
    init_crash_handler = init_path = init_poller = init_signal = _skip
    outstream_class = None  # type: ignore[assignment]  # output stays on the descriptors

    if sys.platform == "win32":
        # Any local user could listen to a TCP port, and there are no Unix sockets. So open none at all.
        init_heartbeat = _skip

        def _bind_socket(self, socket: Any, port: int) -> int:
            socket.bind(f"inproc://nbgpu-{id(socket)}")
            return port

    def init_iopub(self, context: Any) -> None:
        # The original also opens a TCP port, for the output of forked children. Ours write to the pipes.
        socket = context.socket(zmq.PUB)
        self.iopub_port = self._bind_socket(socket, self.iopub_port)  # type: ignore[no-untyped-call, unused-ignore]
        self.iopub_thread = IOPubThread(socket, pipe=False)  # type: ignore[no-untyped-call]
        self.iopub_thread.start()  # type: ignore[no-untyped-call]
        self.iopub_socket = self.iopub_thread.background_socket


def start_shell(folder: str) -> None:
    """Give this process the shell that its forks' kernels will have. It starts no thread.

    Many libraries decide how to display things as they are imported, by the shell that they find.
    """
    comms = CommManager()  # type: ignore[no-untyped-call]  # Widgets register with it.
    home, path = _own_folder(folder), list(sys.path)
    with _environment(IPYTHONDIR=home, VIRTUAL_ENV=None):
        ZMQInteractiveShell.instance(
            config=Config(HistoryManager=_HISTORY, IPKernelApp={}),
            kernel=SimpleNamespace(comm_manager=comms),
            compiler_class=XCachingCompiler,
        )
    sys.path[:] = path


def _own_folder(folder: str) -> str:
    home = os.path.join(folder, str(os.getpid()))
    os.makedirs(home, mode=0o700, exist_ok=True)
    return home


def start_kernel(folder: str) -> InteractiveShell:
    """Make this process a kernel with its files in `folder`. The caller's loop stands in for its own."""
    home, on_windows = _own_folder(folder), sys.platform == "win32"
    options: dict[str, Any] = {
        "config": Config(HistoryManager=_HISTORY),
        "transport": "tcp" if on_windows else "ipc",
        "ip": "127.0.0.1" if on_windows else os.path.join(home, "ipc"),
        "connection_dir": home,
        "connection_file": os.path.join(home, "kernel.json"),
        "capture_fd_output": False,
        "log_level": logging.CRITICAL,  # also silences the banner
    }
    # An override or an option that the library has renamed would be ignored without a word.
    overrides = [name for name in vars(_WorkerApp) if not name.startswith("__")]
    require(IPKernelApp, *overrides, *options, "iopub_port", "iopub_thread", "iopub_socket")
    require(HistoryManager, *_HISTORY)
    path = list(sys.path)
    with _environment(IPYTHONDIR=home, VIRTUAL_ENV=None):
        app = _WorkerApp.instance(**options)
        app.initialize([])  # type: ignore[no-untyped-call]
    sys.path[:] = path
    assert isinstance(app.shell, InteractiveShell)
    app.shell.parent = app.shell.kernel = app.kernel  # type: ignore[attr-defined]  # It may be `start_shell`'s.
    return app.shell


@contextlib.contextmanager
def _environment(**variables: str | None) -> Iterator[None]:
    """Set or remove variables for a while. IPython has no other switch for what it does with these."""
    before = {name: os.environ.get(name) for name in variables}
    _set_variables(variables)
    try:
        yield
    finally:
        _set_variables(before)


def _set_variables(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
