"""Files through which items and tests tell each other what has happened.

They are named as lock files are, so that nbgpu neither has items take turns at them nor undoes them.
"""

from tests.kernel import wait_until

_IN_THE_NOTEBOOK = """
import os, signal, sys, time
import nbgpu

def mark(name):
    "Note that this has happened, and say how often it has."
    with open(os.path.join({folder!r}, f"mark-{{name}}.lock"), "a") as file:
        file.write(f"{{os.getpid()}}\\n")
    return count(name)

def count(name):
    try:
        with open(os.path.join({folder!r}, f"mark-{{name}}.lock")) as file:
            return len(file.readlines())
    except FileNotFoundError:
        return 0

def until(name, times=1):
    while count(name) < times:
        time.sleep(0.005)

def spin():
    "C code that heeds no signal, and never lets go of the GIL."
    sum(iter(int, 1))

def kinds(results):
    return {{index: type(error).__name__ for index, error in results.errors.items()}}
"""


class Marks:
    """Defines `mark`, `count`, `until`, `spin` and `kinds` in a notebook."""

    def __init__(self, notebook):
        self._folder = notebook.folder
        notebook.run(_IN_THE_NOTEBOOK.format(folder=str(self._folder)))

    def set(self, name):
        (self._folder / f"mark-{name}.lock").write_text("0\n")

    def clear(self, name):
        (self._folder / f"mark-{name}.lock").unlink()

    def pids(self, name):
        path = self._folder / f"mark-{name}.lock"
        return list(map(int, path.read_text().split())) if path.exists() else []

    def count(self, name):
        return len(self.pids(name))

    def wait(self, name, times=1):
        """The processes that have left this mark."""
        wait_until(lambda: self.count(name) >= times)
        return self.pids(name)


def worker_pids(notebook):
    """Those of the default pool, once all are idle."""

    def when_idle():
        workers = notebook.value("[(each.state, each.pid) for each in nbgpu.default_pool().status()]")
        return len(workers) >= 2 and all(state == "idle" for state, _ in workers) and workers

    return [pid for _, pid in wait_until(when_idle)]
