"""A real Jupyter kernel, driven as a front end drives it."""

import ast
import contextlib
import os
import queue
import re
import sys
import tempfile
import time
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager

ROOT = Path(__file__).parent.parent
PATIENCE = 180  # seconds; only a hang takes this long

# In a kernel of IPython 7, `tests` is a package of IPython's own.
IMPORT_FAKE_NVML = f"""
from importlib import util
spec = util.spec_from_file_location("fake_nvml", {str(ROOT / "tests" / "fake_nvml.py")!r})
spec.loader.exec_module(fake_nvml := util.module_from_spec(spec))
"""


def wait_until(condition, seconds=60):
    """Poll for an event that sends no signal, and return the condition's value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Cell:
    """All that a front end got for one cell."""

    id: str
    messages: list = field(default_factory=list)
    finished: bool = False

    def contents(self, *kinds):
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def stream(self, name):
        return "".join(content["text"] for content in self.contents("stream") if content["name"] == name)

    @property
    def stdout(self):
        return self.stream("stdout")

    @property
    def stderr(self):
        return self.stream("stderr")

    @property
    def text(self):
        return self.stdout + self.stderr

    @property
    def displays(self):
        """The MIME bundles of its displays, updates and result, in order."""
        return [c["data"] for c in self.contents("display_data", "update_display_data", "execute_result")]

    @property
    def error(self):
        """The name of the exception's type, or None."""
        return next((content["ename"] for content in self.contents("error")), None)

    @property
    def message(self):
        return next((content["evalue"] for content in self.contents("error")), "")

    @property
    def traceback(self):
        lines = [line for content in self.contents("error") for line in content["traceback"]]
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(lines))


class ThisPython(KernelManager):
    """Starts the tests' own interpreter, whatever kernel specs the machine has."""

    @property
    def kernel_spec(self):
        history = "--HistoryManager.hist_file=:memory:"  # A file costs a third of a short cell's time.
        return KernelSpec(
            argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}", history]
        )


def private_address():
    """Options for a kernel with Unix sockets. Two that start at once may choose the same TCP port."""
    if sys.platform == "win32":
        return {}
    return {"transport": "ipc", "ip": os.path.join(tempfile.gettempdir(), f"kernel-{uuid.uuid4().hex[:12]}")}


class Notebook:
    def __init__(self, folder, env=None):
        self.folder = Path(folder)
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        env = {**os.environ, "PYTHONPATH": path, "IPYTHONDIR": str(self.folder / ".ipython"), **(env or {})}
        env.pop("PYTEST_CURRENT_TEST", None)  # with it, ipykernel captures no descriptors
        self.manager = ThisPython(**private_address())
        self.manager.start_kernel(cwd=str(folder), env={k: v for k, v in env.items() if v is not None})
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(PATIENCE)
        self.cells = {}
        self.run("%load_ext nbgpu")
        self.process = psutil.Process(self.value("__import__('os').getpid()"))

    def start(self, code, *, stdin=False, cell_id=None, history=True):
        """Send a cell, and do not wait for it."""
        content = {"code": code, "silent": False, "store_history": history, "user_expressions": {}}
        content |= {"allow_stdin": stdin, "stop_on_error": False}
        metadata = {"cellId": cell_id} if cell_id else {}
        request = self.client.session.msg("execute_request", content, metadata=metadata)
        self._drop_replies()
        self.client.shell_channel.send(request)
        cell = Cell(request["header"]["msg_id"])
        self.cells[cell.id] = cell
        return cell

    def _drop_replies(self):
        """A kernel sends no more replies once some thousands are unread, and a few tests wait for one."""
        with contextlib.suppress(queue.Empty):
            while True:
                self.client.get_shell_msg(timeout=0)

    def wait_for(self, condition):
        """Take in messages until `condition()` holds."""
        while not condition():
            message = self.client.get_iopub_msg(timeout=PATIENCE)
            if cell := self.cells.get(message["parent_header"].get("msg_id")):
                cell.messages.append(message)
                cell.finished |= message["content"].get("execution_state") == "idle"

    def finish(self, cell):
        self.wait_for(lambda: cell.finished)
        return cell

    def attempt(self, code):
        """Run a cell that may fail."""
        return self.finish(self.start(code))

    def run(self, code, **options):
        cell = self.finish(self.start(code, **options))
        assert cell.error is None and "UsageError" not in cell.stderr, cell.traceback + cell.stderr
        return cell

    def fail(self, code):
        cell = self.attempt(code)
        assert cell.error is not None, f"the cell raised nothing: {cell.text}"
        return cell

    def value(self, expression):
        """The value of an expression whose repr is a Python literal."""
        return ast.literal_eval(self.run(f"print(repr(({expression})))").stdout.splitlines()[-1])

    def interrupt(self):
        self.manager.interrupt_kernel()

    def descendants(self):
        return [child for child in self.process.children(recursive=True) if is_running(child)]

    def close(self):
        """Kill the kernel, and check that nothing outlives it."""
        children = self.descendants() if is_running(self.process) else []
        self.client.stop_channels()
        # jupyter_client 7 leaves this to the garbage collector, whose order then decides whether it warns.
        self.client.context.destroy(linger=0)
        self.manager.shutdown_kernel(now=True)
        wait_until(lambda: not any(map(is_running, children)))


def kernel_for_many_tests(folder, variables=None):
    """Its workers make their own imports, so what one has does not depend on the tests that came before."""
    kernel = Notebook(folder, variables)
    kernel.run("%gpu_pool stop")
    return kernel
