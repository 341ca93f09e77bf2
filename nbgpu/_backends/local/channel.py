"""Pickled messages over a private stream socket, with large buffers and file descriptors beside the pickle.

`multiprocessing.connection` would not do, for three reasons. An interrupt in the middle of a write must not
leave half a message on the wire, so a `Frame` knows how far it has got. The engine's thread must never wait
for a worker to read, so the notebook writes through a `Sender`. And shared memory has no name, so its
descriptors must travel inside messages.

On the wire a message is: a header; one byte for each batch of descriptors, which carries that batch; the
sizes of the buffers; the pickle; the buffers.
"""

import bisect
import contextlib
import errno
import io
import itertools
import pickle
import socket
import struct
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable
from typing import Any, NoReturn

from nbgpu._util.process import Descriptor

_HEADER = struct.Struct("QII")  # bytes of pickle, number of buffers, number of descriptors
_DESCRIPTORS_PER_WRITE = 250  # Linux takes 253
_PARTS_PER_WRITE = 512  # below IOV_MAX
_BYTES_PER_CALL = 1 << 30  # macOS and Windows count in 32 bits
_DESCRIPTOR_TIMEOUT = 30.0
_SMALL = 1 << 16
# No room for descriptors in flight, as Linux and macOS say it. It ends when the receiver reads.
_NO_ROOM = (errno.ETOOMANYREFS, errno.EMSGSIZE)
# Windows has no such flag, and macOS heeds it only when receiving.
_DONT_WAIT: int = getattr(socket, "MSG_DONTWAIT", 0) if sys.platform == "linux" else 0


class OutOfDescriptors(OSError):
    """The receiver had no room for a message's descriptors. The channel is of no more use."""

    def __init__(self) -> None:
        super().__init__(errno.EMFILE, "Too many open files to receive a message; raise `ulimit -n`")


class _NotPlain(Exception):
    """The message holds a buffer or a descriptor."""


def _refuse(_: object) -> NoReturn:
    raise _NotPlain


class _PlainPickler(pickle.Pickler):
    """Pickles messages without buffers. It stays in C, where `persistent_id` costs a call per object."""

    def reducer_override(self, obj: Any) -> Any:
        return _refuse(obj) if type(obj) is Descriptor else NotImplemented


class _Pickler(pickle.Pickler):
    """Leaves buffers and descriptors out of the pickle, and lists them.

    Unlike `buffer_callback`, this lets all buffers arrive writable.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.buffers: list[pickle.PickleBuffer] = []
        self.descriptors: list[Descriptor] = []
        self._ids: dict[int, tuple[bool, int]] = {}

    def persistent_id(self, obj: Any) -> tuple[bool, int] | None:
        kind = type(obj)
        if kind is not pickle.PickleBuffer and kind is not Descriptor:
            return None
        if id(obj) not in self._ids:
            out_of_band: list[Any] = self.descriptors if kind is Descriptor else self.buffers
            self._ids[id(obj)] = kind is Descriptor, len(out_of_band)
            out_of_band.append(obj)
        return self._ids[id(obj)]


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytearray, buffers: list[bytearray], descriptors: list[Descriptor]) -> None:
        super().__init__(io.BytesIO(data))
        self._buffers = buffers
        self._descriptors = descriptors

    def persistent_load(self, key: tuple[bool, int]) -> Descriptor | bytearray:
        is_descriptor, index = key
        return self._descriptors[index] if is_descriptor else self._buffers[index]


class Frame:
    """One message on its way out. Writing can stop anywhere, also by an interrupt, and go on later."""

    def __init__(self, message: object) -> None:
        self._descriptors: list[Descriptor] = []
        self._batches = 0
        self._written: list[int] = []
        try:
            self._parts = self._plain_parts(message)
        except _NotPlain:
            self._parts = self._all_parts(message)
        self._starts = [0, *itertools.accumulate(map(len, self._parts))]

    def _plain_parts(self, message: object) -> list[bytes | memoryview]:
        file = io.BytesIO()
        _PlainPickler(file, 5, buffer_callback=_refuse).dump(message)
        data = file.getvalue()
        header = _HEADER.pack(len(data), 0, 0)
        return [header + data] if len(data) < _SMALL else [header, data]

    def _all_parts(self, message: object) -> list[bytes | memoryview]:
        file = io.BytesIO()
        pickler = _Pickler(file)
        pickler.dump(message)
        data = file.getvalue()
        buffers = [buffer.raw() for buffer in pickler.buffers]
        self._descriptors = pickler.descriptors
        self._batches = -(-len(self._descriptors) // _DESCRIPTORS_PER_WRITE)
        header = _HEADER.pack(len(data), len(buffers), len(self._descriptors))
        sizes = array("Q", map(len, buffers)).tobytes()
        return [header, *[b"\0"] * self._batches, sizes, data, *buffers]

    @property
    def begun(self) -> bool:
        return bool(self._written)

    def write(self, sock: socket.socket, flags: int = 0) -> None:
        """Write the rest. With MSG_DONTWAIT, raise BlockingIOError when that would mean waiting."""
        # `extend(map(...))` writes and notes the count in one step, which no signal handler can split.
        if len(self._parts) == 1 and not self._written:
            self._written.extend(map(sock.send, self._parts, [flags]))
        deadline = time.monotonic() + _DESCRIPTOR_TIMEOUT
        while (position := sum(self._written)) < self._starts[-1]:
            try:
                self._write_some(sock, position, flags)
            except OSError as error:
                if error.errno not in _NO_ROOM or time.monotonic() > deadline:
                    raise
                if flags:
                    raise BlockingIOError from error
                time.sleep(0.005)

    def _write_some(self, sock: socket.socket, position: int, flags: int) -> None:
        """Write as much from that byte on as one system call takes."""
        index = bisect.bisect_right(self._starts, position) - 1
        rest = memoryview(self._parts[index])[position - self._starts[index] :][:_BYTES_PER_CALL]
        if sys.platform == "win32":
            self._written.extend(map(sock.send, [rest]))
        else:
            parts = [rest, *self._parts_to_join(index, position)]
            self._written.extend(map(sock.sendmsg, [parts], [self._rights(index)], [flags]))

    def _parts_to_join(self, index: int, position: int) -> list[bytes | memoryview]:
        """The parts after the one at `index` that can go into the same system call."""
        if self._batches and index <= self._batches:
            return []  # descriptors stick to the first byte of a write, so their byte goes alone
        last = bisect.bisect_right(self._starts, position + _BYTES_PER_CALL) - 1
        return self._parts[index + 1 : min(last, index + _PARTS_PER_WRITE)]

    def _rights(self, index: int) -> list[tuple[int, int, bytes]]:
        """The ancillary data that carries a batch of descriptors, if the part at `index` is for one."""
        if not 1 <= index <= self._batches:
            return []
        batch = self._descriptors[(index - 1) * _DESCRIPTORS_PER_WRITE : index * _DESCRIPTORS_PER_WRITE]
        assert sys.platform != "win32"
        return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", [d.number for d in batch]).tobytes())]


class Channel:
    """One end of a connection. Any thread may send; one at a time may receive."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        self.socket = sock
        self._sending = threading.Lock()

    def send(self, message: object) -> None:
        """Block until the message is written. An interrupt never leaves half of it on the wire."""
        frame = Frame(message)
        with self._sending:
            self._write_whole(frame)

    def _write_whole(self, frame: Frame) -> None:
        try:
            frame.write(self.socket)
        except BaseException as error:
            if frame.begun and not (isinstance(error, OSError) and error.errno):  # from a signal handler
                self._write_whole(frame)
            raise

    def receive(self) -> object:
        """Block until a message is here. Raise EOFError when the other side is gone."""
        try:
            size, buffer_count, descriptor_count = _HEADER.unpack(self._read(_HEADER.size))
            if not buffer_count and not descriptor_count:
                return pickle.loads(self._read(size))
            descriptors: list[Descriptor] = []
            while len(descriptors) < descriptor_count:
                descriptors += self._read_descriptors()
            sizes = array("Q", self._read(8 * buffer_count))
            data = self._read(size)
            buffers = [self._read(size) for size in sizes]
        except ConnectionError as error:
            raise EOFError from error
        return _Unpickler(data, buffers, descriptors).load()

    def close(self) -> None:
        self.socket.close()

    def close_after_fork(self) -> None:
        """Close a forked child's copy of the socket, which would keep the connection open."""
        self._sending = threading.Lock()  # the thread that held it is not in this process
        self.close()

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            count = self._read_into(rest[:_BYTES_PER_CALL])
            if not count:
                raise EOFError
            rest = rest[count:]
        return data

    def _read_into(self, buffer: memoryview) -> int:
        return self.socket.recv_into(buffer)

    def _read_descriptors(self) -> list[Descriptor]:
        assert sys.platform != "win32"
        room = socket.CMSG_SPACE(_DESCRIPTORS_PER_WRITE * array("i").itemsize)
        byte, rights, flags, _ = self.socket.recvmsg(1, room, getattr(socket, "MSG_CMSG_CLOEXEC", 0))
        descriptors = [Descriptor(number) for _, _, data in rights for number in array("i", data)]
        if not byte:
            raise EOFError
        if flags & socket.MSG_CTRUNC:
            descriptors.clear()  # handling the error may need some
            raise OutOfDescriptors
        return descriptors


class Sender:
    """Sends messages in order without ever waiting.

    On Linux the caller writes what fits at once. A short-lived thread writes the rest, and calls `on_error`
    if that fails for any reason but the other side's end.
    """

    def __init__(self, sock: socket.socket, on_error: Callable[[OSError], None]) -> None:
        self._socket = sock
        self._on_error = on_error
        self._lock = threading.Lock()
        self._frames: deque[Frame] = deque()
        self._writer: threading.Thread | None = None
        self._closed = False

    def send(self, message: object) -> None:
        frame = Frame(message)
        with self._lock:
            if self._closed:
                return
            try:
                self._frames.append(frame)
                if _DONT_WAIT and len(self._frames) == 1 and self._writer is None:
                    frame.write(self._socket, _DONT_WAIT)
                    self._frames.clear()
            except OSError:
                pass  # the writer waits for room, or meets the same error and deals with it
            finally:
                if self._frames and self._writer is None:
                    writer = threading.Thread(target=self._write_all, name="nbgpu-writer", daemon=True)
                    writer.start()
                    self._writer = writer

    def close(self) -> None:
        """Drop what is queued, and close the socket."""
        with self._lock:
            self._closed = True
            writer = self._writer
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # wakes the writer
        if writer is not None:
            writer.join()
        self._socket.close()

    def _write_all(self) -> None:
        with self._lock:
            if self._writer not in (None, threading.current_thread()):
                return  # `send` was interrupted while it started this thread, and has started another
            self._writer = threading.current_thread()
        try:
            while self._write_next():
                pass
        except OSError as error:
            with self._lock:
                self._closed = True
                self._frames.clear()
                self._writer = None
            if not isinstance(error, ConnectionError):
                self._on_error(error)

    def _write_next(self) -> bool:
        with self._lock:
            if not self._frames:
                self._writer = None
                return False
            frame = self._frames.popleft()
        frame.write(self._socket)
        return True
