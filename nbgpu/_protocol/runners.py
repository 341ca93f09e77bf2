"""A runner says how a worker runs one item of a call. It is made in the notebook, and travels in the `Plan`.

The core has two: one runs a cell's body, and one calls a function. A feature brings its own subclass, as
whole loops and searches do. The worker imports that class as it unpickles the plan, so the core never has to.
"""

import marshal
from collections.abc import Container
from types import CodeType
from typing import Any, ClassVar, Literal, Protocol

from nbgpu._code.body import is_async, run_body, wait_for

Style = Literal["item", "star", "call"]
"""What a function takes: the item, its parts, or its pair of arguments and keywords."""

NO_ARGUMENTS = ()  # the item of a "call" that has none


class Scope(Protocol):
    """What a runner sees of the worker's copy of the call's variables."""

    function: Any  # the call's, unless it runs a cell's body

    @property
    def globals(self) -> dict[str, Any]: ...


class Runner:
    """Runs one item in a worker. Its attributes tell the core what that involves."""

    style: str = "item"  # `Results` store this word, so that `retry(fn)` knows how to call `fn`
    withheld: frozenset[str] = frozenset()  # globals that are not sent, though the code reads them
    audits: ClassVar[bool] = False
    """Whether it finds out itself what an item changes, writes and draws.

    The core then warns of none of that, and watches each copy, however few the items are.
    """
    lands_with_variables: ClassVar[bool] = False
    """Whether its CUDA values land on the GPU that the call's variables use, and not on the current one."""
    write_back_advice: ClassVar[str] = (
        "Return the value instead, or put a bare %%gpu_map above the whole `for` loop."
    )

    def run(self, scope: Scope, index: int, item: Any, *, is_last: bool) -> object:
        """Give the item's value. `is_last` is true only where the call has named its last item."""
        raise NotImplementedError

    def observe(self, scope: Scope, group: Any, foreign: Container[int], mappings: list[Any]) -> None:
        """See a group of variables that has just been unpickled. Only a runner that `audits` is shown them.

        `foreign` has the ids of other groups' objects, and `mappings` this group's copy-on-write memory.
        """


class BodyRunner(Runner):
    """Runs the compiled body of a cell, with the item bound to its target."""

    def __init__(self, code: CodeType) -> None:
        self.code = code

    def run(self, scope: Scope, index: int, item: Any, *, is_last: bool) -> object:
        value = run_body(self.code, scope.globals, item)
        return wait_for(value) if is_async(self.code) else value

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "code": marshal.dumps(self.code)}  # Pickle refuses code.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, code=marshal.loads(state["code"]))


class FunctionRunner(Runner):
    """Calls the function that came with the call's variables."""

    def __init__(self, style: Style) -> None:
        self.style = style

    def run(self, scope: Scope, index: int, item: Any, *, is_last: bool) -> object:
        if self.style == "item":
            return scope.function(item)
        args, keywords = (item, {}) if self.style == "star" or not item else item
        return scope.function(*args, **keywords)
