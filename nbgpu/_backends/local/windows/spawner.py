"""The notebook's side: starts workers and the janitor, and reads what the workers send."""

import _winapi
import contextlib
import json
import mmap
import os
import secrets
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Mapping, Sequence

from nbgpu._backends.interface import Listener, Worker
from nbgpu._backends.local import boot, shared_status
from nbgpu._backends.local.channel import Channel, Sender
from nbgpu._backends.local.folder import remove_folder
from nbgpu._backends.local.relay import MESSAGES_BEFORE_OUTPUT, STREAMS, Relay, RelayedWorker
from nbgpu._backends.local.windows import child, system
from nbgpu._files import recovery

assert sys.platform == "win32"

_TIMEOUT = 5.0
_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC000013A: "Ctrl-C",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
_LAST_BYTES_TIMEOUT = 0.25


class Spawner:
    """Starts the janitor, and each worker as a new interpreter. Nothing can be preloaded here."""

    alive = True  # the workers depend on no other process

    def __init__(self, env: Mapping[str, str], entry: str, preload: Sequence[str], folder: str) -> None:
        self._env = dict(env)
        self._entry = entry
        self._folder = folder
        self._lock = threading.Lock()
        self._closed = False
        self._workers: weakref.WeakSet[LocalWorker] = weakref.WeakSet()
        command = boot.command(f"{__name__}:run_janitor", os.getpid(), folder)
        self._janitor = spawn(command, os.environ, subprocess.DEVNULL, subprocess.DEVNULL)

    def start(self, listener: Listener, env: Mapping[str, str]) -> Worker:
        merged = {name.upper(): value for name, value in (*self._env.items(), *env.items())}
        with self._lock:
            if self._closed:
                raise OSError("its launcher was closed")
            worker = LocalWorker(listener, merged, self._folder, self._entry)
            self._workers.add(worker)
        return worker

    def close(self) -> None:
        with self._lock:
            self._closed = True
        workers = list(self._workers)
        for worker in workers:
            worker.stop("was stopped")
        for worker in workers:
            worker.wait(_TIMEOUT)
        remove_folder(self._folder)
        # A dying worker's files can outlast that one try. Then the janitor goes on, as its input is closed.
        with self._janitor:
            if not os.path.exists(self._folder):
                self._janitor.kill()


def run_janitor(notebook: int, folder: str) -> None:
    """Wait until the notebook is gone, and remove the folder as soon as the dying workers let go of it."""
    os.chdir(os.path.dirname(sys.executable))  # a folder that a process is in cannot be deleted
    sys.stdin.buffer.read()
    deadline = time.monotonic() + _TIMEOUT
    while os.path.exists(folder) and time.monotonic() < deadline:
        remove_folder(folder)
        time.sleep(0.05)
    recovery.recover(notebook, os.path.dirname(folder))


class LoopbackChannel(Channel):
    """A channel that holds the worker's end too: if a crash closed that, TCP would drop unread messages."""

    def __init__(self, cleanup: contextlib.ExitStack) -> None:
        ours, self.theirs = map(cleanup.enter_context, system.socket_pair())
        self._ended, self._alive = map(cleanup.enter_context, system.socket_pair())
        super().__init__(ours)

    def wait(self) -> None:
        select.select([self.socket, self._ended], [], [])

    def ready(self) -> bool:
        """Whether a message has begun to arrive, or the worker is gone."""
        return bool(select.select([self.socket, self._ended], [], [], 0)[0])

    def end(self) -> None:
        """The worker is gone: let `receive` read what it left, and then raise EOFError."""
        # The shutdown is not enough. It can wait for ever behind a send that the worker died in.
        with contextlib.suppress(OSError):
            self.theirs.shutdown(socket.SHUT_WR)
        self._alive.close()

    def release(self) -> None:
        """Close all but our own end. This wakes a writer that waits for room."""
        self.theirs.close()
        self._ended.close()

    def _read_into(self, buffer: memoryview) -> int:
        self.wait()
        if not select.select([self.socket], [], [], _LAST_BYTES_TIMEOUT)[0]:
            return 0
        return super()._read_into(buffer)


def spawn(command: list[str], env: Mapping[str, str], stdout: int, stderr: int) -> "subprocess.Popen[bytes]":
    """Start Python on a hidden console of its own, which the notebook's Ctrl-C does not reach."""
    python, *arguments = command
    # A virtual environment's python.exe only starts the real one, which could be born outside the job.
    real = getattr(sys, "_base_executable", python)
    if os.path.normcase(real) != os.path.normcase(python):
        env = {**env, "__PYVENV_LAUNCHER__": python}
    return subprocess.Popen(
        [real, *arguments],
        env=env,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        creationflags=subprocess.CREATE_NO_WINDOW,
    )


class LocalWorker(RelayedWorker):
    """The notebook's side of one worker. Its socket and its pipes need a thread each; a lock keeps order."""

    def __init__(self, listener: Listener, env: Mapping[str, str], folder: str, entry: str) -> None:
        self._folder = folder
        self._cause: str | None = None
        self._delivering = threading.Lock()
        self._job = system.new_job()
        self._interrupt = system.new_event()
        status_name = f"nbgpu-{secrets.token_hex(16)}"
        self._shared_status = shared_status.SharedStatus(mmap.mmap(-1, shared_status.SIZE, status_name))
        self._relay = Relay(listener, self._shared_status, self.kill)
        with contextlib.ExitStack() as cleanup:
            self._connection = LoopbackChannel(cleanup)
            self._sender = Sender(self._connection.socket, self._on_send_error)
            self._process = cleanup.enter_context(self._spawn(env, entry))
            cleanup.callback(self._process.kill)
            self.pid = self._process.pid
            self._handle = system.Handle(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, self.pid))
            self._send_start_info(status_name)
            _start_thread(self._watch)
            cleanup.pop_all()

    def _spawn(self, env: Mapping[str, str], entry: str) -> "subprocess.Popen[bytes]":
        self._pipes: dict[str, system.Handle] = {}
        ends = []
        try:
            for stream in STREAMS:
                self._pipes[stream], end = system.pipe()
                ends.append(end)
            return spawn(boot.command(f"{child.__name__}:main", self._folder, entry), env, *ends)
        finally:
            for end in ends:
                os.close(end)

    def _send_start_info(self, status_name: str) -> None:
        assert self._process.stdin is not None
        with self._process.stdin as stdin:
            try:
                system.call("AssignProcessToJobObject", self._job, self._handle)
                shared = self._connection.theirs.share(self.pid).hex()
                interrupt = self._interrupt.copy_to(self._handle)
                read_ends = [pipe.copy_to(self._handle) for pipe in self._pipes.values()]
                info = child.StartInfo(shared, status_name, interrupt, read_ends)
                stdin.write(json.dumps(info).encode() + b"\n")
            except OSError:
                if self._process.poll() is None:  # otherwise its output says more than this error
                    raise

    def interrupt(self) -> None:
        system.call("SetEvent", self._interrupt)

    def kill(self) -> None:
        self.stop("was killed")

    def stop(self, cause: str) -> None:
        """End the worker and its children. `cause` is reported, unless it had ended already."""
        if self._process.returncode is None:
            self._cause = self._cause or cause
        with contextlib.suppress(OSError):
            system.call("TerminateJobObject", self._job, 1)

    def wait(self, seconds: float) -> None:
        _winapi.WaitForSingleObject(self._handle.number, int(seconds * 1000))

    def _watch(self) -> None:
        """Wait for the process to end, relay what it has left, and report its exit."""
        readers = [_start_thread(self._follow_messages), _start_thread(self._follow_output)]
        code = self._process.wait()
        self._has_exited = True
        self.kill()  # what it had started
        self._connection.end()
        for reader in readers:
            reader.join()
        self._read_output()
        self._connection.release()
        self._sender.close()
        remove_folder(os.path.join(self._folder, str(self.pid)))
        del self._pipes  # they hold handles
        self._report_exit(self._cause or _describe_exit(code))

    def _follow_messages(self) -> None:
        more = True
        while more:
            self._connection.wait()
            with self._delivering:
                more = self._read_messages(1)

    def _read_messages(self, most: int) -> bool:
        """Relay those that are here, or return False if no more can come."""
        for _ in range(most):
            if not self._connection.ready():
                break
            if not self._relay.read_message(self._connection, self._read_output):
                return False
        return True

    def _follow_output(self) -> None:
        while self._wait_for_output():
            with self._delivering:
                self._read_messages(MESSAGES_BEFORE_OUTPUT)
                self._read_output()

    def _wait_for_output(self) -> bool:
        """Wait until a pipe has text, and read none. False when the worker has ended.

        The worker may begin its next item once the pipes are empty, so the item's id must be read first.
        """
        reads = []
        for pipe in self._pipes.values():
            with contextlib.suppress(BrokenPipeError):
                reads.append(_winapi.ReadFile(pipe.number, 0, True)[0])
        handles = [self._handle.number, *(read.event for read in reads)]
        woken_by = _winapi.WaitForMultipleObjects(handles, False, _winapi.INFINITE)
        for read in reads:
            with contextlib.suppress(OSError):
                read.cancel()
                read.GetOverlappedResult(True)
        return woken_by != _winapi.WAIT_OBJECT_0

    def _read_output(self) -> None:
        for stream, pipe in self._pipes.items():
            with contextlib.suppress(BrokenPipeError):
                if count := system.unread(pipe.number):
                    item_id = self._shared_status.item_id
                    read = _winapi.ReadFile(pipe.number, count, True)[0]
                    read.GetOverlappedResult(True)
                    self._relay.output(stream, read.getbuffer() or b"", item_id)
        self._shared_status.count_output_round()


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="nbgpu-worker", daemon=True)
    thread.start()
    return thread


def _describe_exit(code: int) -> str:
    if code in _CRASHES:
        return f"was ended by {_CRASHES[code]} (0x{code:X})"
    return f"exited with code {code}" if code < 1 << 31 else f"exited with code 0x{code:X}"
