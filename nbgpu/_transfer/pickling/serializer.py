"""The pickler for what travels between the notebook and a worker."""

import io
from types import FunctionType, ModuleType
from typing import Any

from nbgpu._transfer.memory.payload import Payload, Route
from nbgpu._transfer.memory.regions import View
from nbgpu._transfer.memory.routing import Draft, make_payloads
from nbgpu._transfer.pickling.pickler import SEND, Pickler


class Serializer(Pickler):
    """Writes a pickle without the memory of its arrays, and collects a `View` of each in its place.

    As it is, it pickles what goes back to the notebook. `_capture.graph.Graph` extends it for the way out,
    and fills in the hooks, through which reducers tell what they meet.
    """

    purpose = SEND
    homeward = True  # from a worker to the notebook

    def __init__(self, route: Route) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=5)
        self.route = route
        self.on_gpu = False
        self.gpus: set[int] = set()  # those that the pickle names
        self.checked_files: dict[int, tuple[bool, object]] = {}  # by the id of a np.memmap, and with it
        self._views: list[View] = []

    def refer_to(self, view: View) -> int:
        """Have the memory of an array travel, and give the number by which the pickle is to name it."""
        self._views.append(view)
        return len(self._views) - 1

    def draft(self) -> Draft:
        """The pickles so far, with their views."""
        return Draft(self._file.getvalue(), self._views, self.on_gpu, gpus=frozenset(self.gpus))

    def notebook_globals(self, function: FunctionType) -> dict[str, Any] | None:
        """The globals that must arrive together with a function of the notebook's. None for any other."""
        return None

    def met(self, definition: FunctionType | type | ModuleType) -> None:
        """Told of each module that is pickled, and of each function or class that is pickled by value."""

    def met_import(self, definition: FunctionType | type) -> None:
        """Told of each function or class that is pickled by its name."""

    def has_module(self, name: str) -> bool:
        """Whether the receiver has this one of the user's modules, in the sender's version and state."""
        return False

    def met_shared_state(self, description: str, *, unless_own: bool = False) -> None:
        """Told of an object whose holders expect to see each other's changes, which a copy cannot give.

        `unless_own` says that this does no harm where the object belongs to a single item.
        """


def pack(value: object) -> Payload:
    """A payload of plain bytes, which any process can open."""
    serializer = Serializer(Route())
    serializer.dump(value)
    return make_payloads([serializer.draft()], serializer.route, again=False).payloads[0]
