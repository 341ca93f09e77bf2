"""What nbgpu needs to know of a library in order to carry its settings."""

from collections.abc import Callable
from typing import Any, ClassVar

Settings = dict[str, Any]


class Adapter:
    """Reads and writes the settings of one library. It is made only once that library is imported."""

    name: ClassVar[str]  # of the library's module
    unsent: ClassVar[tuple[str, ...]] = ()  # settings of which each worker has its own value
    decisive: ClassVar[tuple[str, ...]] = ()  # those that change results, of which a checkpoint takes note
    loggers: ClassVar[tuple[str, ...]] = ()  # those whose level is one of the settings
    has_blocks: ClassVar[bool] = False  # its `with` blocks change them, and a loop's bookkeeping is to follow

    @classmethod
    def suits(cls, module: object) -> bool:
        """Whether the module is the library, and not a file or a folder of the user's with its name.

        For such a module, any failure to read the settings is an error: the results might be wrong.
        """
        return hasattr(module, "__version__")

    def __init__(self, module: Any) -> None:
        self.module = module

    def read(self) -> Settings:
        """The settings of this thread. Later changes to them do not show in the result."""
        raise NotImplementedError

    def write(self, name: str, value: Any) -> None:
        """Change one setting. An exception becomes a warning that names it."""
        raise NotImplementedError

    def watch(self) -> Callable[[], bool]:
        """A function that says whether the settings are still as now. It is called after every item."""
        read, values = self.read, self.read()
        return lambda: read() == values

    def modes(self) -> object:
        """A value that differs inside those of the library's `with` blocks that change no setting."""
        return None

    def for_worker(self, name: str, value: Any) -> Any:
        """What to send in place of a value that has its meaning only in this process."""
        return value

    def variable(self, name: str) -> str | None:
        """The environment variable that the library takes this setting from, as it is imported."""
        return None


class ThreadState:
    """The settings that a library keeps for each thread, in a thread that works on behalf of another."""

    def __init__(self) -> None:
        self._followed: Settings = {}

    @staticmethod
    def read() -> Settings:
        """Those of the calling thread."""
        raise NotImplementedError

    def write(self, changed: Settings) -> None:
        raise NotImplementedError

    def follow(self, settings: Settings) -> None:
        """Set, in this thread, what the other one has changed since the last time."""
        changed = {name: value for name, value in settings.items() if self._followed.get(name) != value}
        self._followed = settings
        if changed:
            self.write(changed)


THREAD_STATES: list[type[ThreadState]] = []


def same(one: object, other: object) -> bool:
    """Whether two settings are equal. Those that hold arrays may be unable to say, and then are not."""
    try:
        return one is other or bool(one == other)
    except Exception:
        return False


ADAPTERS: dict[str, type[Adapter]] = {}
"""By package, those of the libraries whose files have been loaded."""


def register(kind: type[Adapter]) -> type[Adapter]:
    """A decorator with which a library's file has its settings carried."""
    ADAPTERS[kind.name] = kind
    return kind
