"""A worker that runs the code it is sent, and the listener that the tests hear it with."""

import os
import queue
import signal
import sys
import threading
from pathlib import Path

# Workers import this file by its short name: IPython 7 puts a package named `tests` on the path.
sys.path.append(str(Path(__file__).parent))
MODULE = "puppet"
ENTRY = f"{MODULE}:main"
ROOT = Path(__file__).parents[3]
PATIENCE = 120

IMPORTED_BY = os.getpid()


def main(link):
    """Each message is (code, value). The code sees `link`, `send` and `value`."""
    names = {"link": link, "send": link.send, "os": os, "sys": sys, "signal": signal}
    while True:
        code, names["value"] = link.receive()
        exec(code, names)


class Puppet:
    def __init__(self, launcher, **env):
        self.events = []
        self.exit = None
        self._messages = queue.SimpleQueue()
        self._ended = threading.Event()
        self.worker = launcher.start(self, env=env)

    def on_message(self, message):
        self.events.append(("message", message))
        self._messages.put(message)

    def on_output(self, stream, text, item_id):
        self.events.append((stream, text, item_id))

    def on_exit(self, exit):
        self.events.append(("exit",))
        self.exit = exit
        self._messages.put(exit)
        self._ended.set()

    def run(self, code, value=None):
        self.worker.send((code, value))

    def receive(self):
        message = self._messages.get(timeout=PATIENCE)
        assert self.exit is None or message is not self.exit, f"{self.exit.cause}\n{self.exit.output}"
        return message

    def ask(self, code, value=None):
        """Run code that sends one message, and return that."""
        self.run(code, value)
        return self.receive()

    def wait(self):
        assert self._ended.wait(PATIENCE)
        return self.exit

    def printed(self, stream="stdout"):
        return "".join(event[1] for event in self.events if event[0] == stream)

    def end(self):
        self.worker.kill()
        return self.wait()
