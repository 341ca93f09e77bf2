"""What a call runs: a cell's body or a function. `Work.capture` pickles what that needs of the notebook."""

import functools
import inspect
import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, replace
from types import FunctionType, ModuleType
from typing import Any, TypeGuard

from nbgpu._capture.graph import Graph
from nbgpu._capture.surroundings import add_module_state
from nbgpu._code.body import Body
from nbgpu._code.names import code_facts
from nbgpu._code.write_backs import WriteBacks, write_backs_of_function
from nbgpu._environment.modules import history
from nbgpu._environment.modules.module_objects import ModuleObjects
from nbgpu._protocol.messages import FUNCTION
from nbgpu._protocol.runners import BodyRunner, FunctionRunner, Runner, Style
from nbgpu._transfer.memory.payload import Route
from nbgpu._transfer.pickling.managers import is_proxy
from nbgpu._util.errors import OptionError


@dataclass(frozen=True)
class Work:
    """A cell's body or a function, with the notebook's globals and the runner that calls it in a worker."""

    namespace: dict[str, Any]
    runner: Runner
    body: Body | None = None
    function: Callable[..., Any] | None = None

    @classmethod
    def of_body(cls, body: Body, namespace: dict[str, Any]) -> "Work":
        return cls(namespace, BodyRunner(body.code), body)

    @classmethod
    def of(cls, function: Callable[..., Any], style: Style) -> "Work":
        if not callable(function):
            raise OptionError(
                f"The first argument must be the function to run, not a {type(function).__name__}."
            )
        return cls(vars(sys.modules["__main__"]), FunctionRunner(style), function=function)

    def with_present_function(self) -> "Work":
        """The same work with the notebook's present definition of its function, as after a fix."""
        name = getattr(self.function, "__qualname__", "")
        if getattr(self.function, "__module__", None) == "__main__" and callable(self.namespace.get(name)):
            return replace(self, function=self.namespace[name])
        return self

    def capture(self, route: Route, lasting: Set[str], share: Sequence[str] = ()) -> Graph:
        """Pickle what the work needs of the notebook.

        `lasting` names what the workers have of their own, and `share` the variables that items only read.
        """
        history.notebooks.update(self.namespace)
        function = self._notebook_function()
        facts = self.body.facts if self.body else function and code_facts(function.__code__)
        words, is_remote = facts.words if facts else frozenset(), not route.same_files
        objects = ModuleObjects(
            history.notebooks,
            self.namespace,
            words,
            lasting,
            is_remote=is_remote,
            is_exact=self.runner.audits,
        )
        graph = Graph(route, self.namespace, lasting, objects)
        graph.targets = _plain_names(self.body.target or "") if self.body else frozenset()
        graph.targets |= self.runner.withheld
        graph.add_read_only(share)
        if self.body is not None:
            graph.sources[self.body.filename] = self.body.lines
            graph.add_cell(self.body.reads, self.body.facts)
        else:
            name = getattr(self.function, "__name__", "")
            graph.add(FUNCTION, self.function, name if name.isidentifier() else "fn")
        add_module_state(graph)
        return graph

    def stores(self) -> frozenset[str]:
        """The globals that it may assign itself."""
        if self.body is not None:
            return self.body.stores
        function = self._notebook_function()
        return code_facts(function.__code__).stores if function else frozenset()

    def warnings(self, graph: Graph) -> list[str]:
        """The warnings about what will act otherwise than in a plain loop, given the captured `graph`."""
        if self.runner.audits:
            return graph.left_behind
        texts = [copied_state(name, description) for name, description in graph.shared_state.items()]
        texts += graph.left_behind
        copied = graph.captured.keys() - graph.read_only
        changed = [
            name
            for name in (self.write_backs() | self._indirect_writes(graph)) & copied
            if not _is_shared(graph.captured[name])
        ]
        if changed:
            names = ", ".join(f"`{name}`" for name in sorted(changed))
            texts.append(
                f"Each item changes only its own copy of {names}, and the notebook sees none of that. "
                + self.runner.write_back_advice
            )
        return texts

    def write_backs(self) -> frozenset[str]:
        """The globals that it plainly changes."""
        if self.body is not None:
            return self.body.write_backs.changed
        function = self._notebook_function()
        return code_facts(function.__code__).write_backs if function else frozenset()

    def _indirect_writes(self, graph: Graph) -> set[str]:
        """The globals that it rebinds, or changes through other functions, and that no other code reads."""
        helpers = {name: each.__code__ for name, each in graph.captured.items() if self._is_notebooks(each)}
        blocks: list[tuple[Set[str], WriteBacks]] = (
            [(self.body.reads.keys(), self.body.write_backs)] if self.body else []
        )
        function = self._notebook_function()
        for code in {*helpers.values(), *([function.__code__] if function else ())}:
            blocks.append((code_facts(code).reads, write_backs_of_function(code)))
        codes = {each.__code__ for each in graph.definitions if self._is_notebooks(each)}
        readers = Counter(name for code in codes for name in code_facts(code).reads)
        readers.update(self.body.reads.keys() if self.body else ())
        written = (name for reads, writes in blocks for name in writes.with_calls(helpers) if name in reads)
        return {name for name in written if readers[name] == 1}

    def _is_notebooks(self, value: object) -> TypeGuard[FunctionType]:
        return type(value) is FunctionType and value.__globals__ is self.namespace

    def _notebook_function(self) -> FunctionType | None:
        """The function within any partials and decorators, if the notebook has defined it."""
        function: Any = self.function
        while isinstance(function, functools.partial):
            function = function.func
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        return function if self._is_notebooks(function) else None


def copied_state(name: str, description: str) -> str:
    """The warning about something whose holders expect to see each other's changes."""
    return f"`{name}` is copied for each item, and is or holds {description}."


def _plain_names(target: str) -> frozenset[str]:
    """The names that a loop's target assigns. One like `cfg.lr` or `row[i]` assigns none."""
    return frozenset(() if "." in target or "[" in target else re.findall(r"\w+", target))


def _is_shared(value: object) -> bool:
    """Whether an item has the object itself, and no copy."""
    return issubclass(type(value), ModuleType) or is_proxy(value)
