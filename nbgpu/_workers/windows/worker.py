"""One worker, as the notebook sees it."""

import _winapi
import contextlib
import json
import mmap
import os
import secrets
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping

from nbgpu._workers import board, boot
from nbgpu._workers.folder import remove_folder
from nbgpu._workers.interface import Listener, Ticket
from nbgpu._workers.outbox import Outbox
from nbgpu._workers.relay import MESSAGES_BEFORE_OUTPUT, STREAMS, Relay
from nbgpu._workers.windows import child, connection, system

assert sys.platform == "win32"

_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000135: "a missing DLL",
    0xC000013A: "Ctrl-C",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}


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


class LocalWorker:
    """Sockets and pipes cannot be waited on together, so each has a thread, and a lock keeps the order."""

    def __init__(self, listener: Listener, env: Mapping[str, str], folder: str, entry: str) -> None:
        self._folder = folder
        self._cause: str | None = None
        self._delivering = threading.Lock()
        self._job = system.new_job()
        self._interrupt = system.new_event()
        board_name = f"nbgpu-{secrets.token_hex(16)}"
        self._board = board.Board(mmap.mmap(-1, board.SIZE, board_name))
        self._relay = Relay(listener, self._board, self.kill)
        with contextlib.ExitStack() as cleanup:
            self._connection = connection.Connection(cleanup)
            self._outbox = Outbox(self._connection.socket, self._on_send_error)
            self._process = cleanup.enter_context(self._spawn(env, entry))
            cleanup.callback(self._process.kill)
            self.pid = self._process.pid
            self._handle = system.open_process(self.pid)
            self._welcome(board_name)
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

    def _welcome(self, board_name: str) -> None:
        assert self._process.stdin is not None
        with self._process.stdin as stdin:
            try:
                system.call("AssignProcessToJobObject", self._job, self._handle)
                shared = self._connection.theirs.share(self.pid).hex()
                interrupt, *gauges = (
                    h.copy_to(self._handle) for h in (self._interrupt, *self._pipes.values())
                )
                stdin.write(json.dumps(child.Welcome(shared, board_name, interrupt, gauges)).encode() + b"\n")
            except OSError:
                if self._process.poll() is None:  # otherwise its output says more than this error
                    raise

    @property
    def ticket(self) -> Ticket | None:
        with contextlib.suppress(AttributeError):  # the board goes with the worker
            return self._board.ticket
        return None

    def send(self, message: object) -> None:
        self._outbox.send(message)

    def interrupt(self) -> None:
        system.call("SetEvent", self._interrupt)

    def kill(self) -> None:
        self.stop("was killed")

    def stop(self, cause: str) -> None:
        if self._process.returncode is None:
            self._cause = self._cause or cause
        with contextlib.suppress(OSError):
            system.call("TerminateJobObject", self._job, 1)

    def wait(self, seconds: float) -> None:
        _winapi.WaitForSingleObject(self._handle.number, int(seconds * 1000))

    def _on_send_error(self, error: OSError) -> None:
        if self._process.returncode is not None:
            return  # the error follows from the exit, and must not pass for its cause
        with contextlib.suppress(AttributeError):
            self._relay.fail("send it a message", error)

    def _watch(self) -> None:
        readers = [_start_thread(self._follow_messages), _start_thread(self._follow_output)]
        code = self._process.wait()
        self.kill()  # what it had started
        self._connection.end()
        for reader in readers:
            reader.join()
        self._read_output()
        self._connection.release()
        self._outbox.close()
        remove_folder(os.path.join(self._folder, str(self.pid)))
        relay = self._relay
        del self._relay, self._board, self._pipes  # they hold handles and the listener
        relay.exit(self._cause or _describe_exit(code))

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
        """Wait without taking any: the worker keeps its ticket only until then. False when it has ended."""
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
                    ticket = self._board.ticket
                    read = _winapi.ReadFile(pipe.number, count, True)[0]
                    read.GetOverlappedResult(True)
                    self._relay.output(stream, read.getbuffer() or b"", ticket)
        self._board.count_output_round()


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="nbgpu-worker", daemon=True)
    thread.start()
    return thread


def _describe_exit(code: int) -> str:
    if code in _CRASHES:
        return f"was ended by {_CRASHES[code]} (0x{code:X})"
    return f"exited with code {code}" if code < 1 << 31 else f"exited with code 0x{code:X}"
