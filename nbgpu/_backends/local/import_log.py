"""Notes which installed modules the notebook imports, so that a template can import them too, meanwhile.

A finder on `sys.meta_path` finds nothing itself. It sees each import begin, the outermost first, and notes
the variables and the path of that moment. A thread then tells the followers of those that have come about,
since code may ask a finder about a module without importing it.

    os.environ["HF_HOME"] = "/data"
    import transformers             # Imports(["transformers", "huggingface_hub", ...], {"HF_HOME": ...}, ...)
"""

import contextlib
import itertools
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import NamedTuple

from nbgpu._util import own_attributes
from nbgpu._util.installed import is_installed, source_file
from nbgpu._util.libraries import package_of
from nbgpu._util.process import current_folder

_PAUSE = 0.1  # seconds between two looks, while imports go on
# The kernel imports parts of these for its own tracebacks, completions and debugger.
_KERNELS_OWN = {
    *("IPython", "asttokens", "comm", "debugpy", "executing", "ipykernel", "jedi", "jupyter_client"),
    *("matplotlib_inline", "nbgpu", "parso", "prompt_toolkit", "pure_eval", "pygments", "stack_data"),
    *("tornado", "traitlets", "zmq"),
}


class Circumstances(NamedTuple):
    """What an import may depend on."""

    environ: dict[str, str]
    path: list[str]
    folder: str | None


class Imports(NamedTuple):
    """Modules that the notebook has imported in this order, and all under the same circumstances."""

    names: list[str]
    circumstances: Circumstances


Follower = Callable[[Imports | None], None]
"""Is told of further imports. None says that those so far are void, as one's file has been replaced."""


class ImportLog:
    """The notebook's imports. Of those from before `start`, it has the packages that its variables use."""

    def __init__(self) -> None:
        self.after_look: Callable[[], None] | None = None  # called in the log's thread
        self._begun: dict[str, Circumstances] = {}  # the modules that have been asked for, and not yet logged
        self._logged: list[Imports] = []
        self._files: dict[str, object] = {}  # by module that is logged, its file's stamp
        self._followers: list[Follower] = []
        self._latest: tuple[object, Circumstances] | None = None
        self._has_news = threading.Event()
        self._lock = threading.RLock()
        self._pid = 0

    def start(self) -> None:
        """Begin to note imports, unless that has begun."""
        with self._lock:
            if self._pid != os.getpid():
                self._pid = os.getpid()
                self._begun = dict.fromkeys(_modules_in_use(), self._circumstances())
                sys.meta_path.insert(0, self)
                threading.Thread(target=self._watch, name="nbgpu-imports", daemon=True).start()

    def follow(self, follower: Follower) -> None:
        """Tell a follower of all imports so far, and of later ones as they come."""
        self.start()
        with self._lock:
            self.look()
            self._followers.append(follower)
            for imports in self._logged:
                follower(imports)

    def unfollow(self, follower: Follower) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._followers.remove(follower)

    def environ_at(self, name: str) -> dict[str, str] | None:
        """The variables that there were when a module was imported. None if it is not logged."""
        with self._lock:
            return next((each.circumstances.environ for each in self._logged if name in each.names), None)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if _is_of_a_library(name):
            self._begun.pop(name, None)
            self._begun[name] = self._circumstances()
            self._has_news.set()

    def look(self) -> None:
        """Log the imports that have come about since the last look, and tell the followers."""
        with self._lock:
            come = {name: each for name, each in self._begun.copy().items() if name in sys.modules}
            for name in come:
                self._begun.pop(name, None)
            stamps = {name: _stamp(sys.modules.get(name)) for name in come}
            if any(self._files.get(name, stamp) != stamp for name, stamp in stamps.items()):
                self._tell([None, *self._logged])
            new = [name for name in come if stamps[name] is not None and name not in self._files]
            self._files |= {name: stamp for name, stamp in stamps.items() if stamp is not None}
            fresh = [Imports(list(names), each) for each, names in itertools.groupby(new, come.__getitem__)]
            self._logged += fresh
            self._tell(list(fresh))

    def _tell(self, news: list[Imports | None]) -> None:
        for follower, imports in itertools.product(self._followers, news):
            follower(imports)

    def _circumstances(self) -> Circumstances:
        """The present ones. A package has thousands of modules, so this is quick if nothing has changed."""
        raw_environ = getattr(os.environ, "_data", os.environ)
        latest = self._latest
        if latest is None or latest[0] != (raw_environ, sys.path):
            path = [entry for entry in sys.path if isinstance(entry, str)]
            now = Circumstances(os.environ.copy(), path, current_folder())
            latest = self._latest = (dict(raw_environ), list(sys.path)), now
        return latest[1]

    def _watch(self) -> None:
        while self._has_news.wait():
            self._has_news.clear()
            time.sleep(_PAUSE)
            self.look()
            if self.after_look is not None:
                self.after_look()


def _is_of_a_library(name: str) -> bool:
    package = name.partition(".")[0]
    return package not in sys.stdlib_module_names and package not in _KERNELS_OWN


def _stamp(module: object) -> object:
    """A value that changes when an installed module's file is replaced. None for any other module."""
    with contextlib.suppress(OSError):
        if (file := source_file(module)) and isinstance(module, ModuleType) and is_installed(module):
            return file, os.stat(file).st_mtime_ns
    return None


def _modules_in_use() -> list[str]:
    """The imported modules of the packages that the notebook's variables come from."""
    packages = set()
    for value in list(own_attributes(sys.modules.get("__main__")).values()):
        if issubclass(type(value), ModuleType):
            packages.add(str(own_attributes(value).get("__name__")).partition(".")[0])
        else:
            packages.add(package_of(value if issubclass(type(value), type | FunctionType) else type(value)))
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return list(filter(_is_of_a_library, names))


notebooks = ImportLog()
