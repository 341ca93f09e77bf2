"""Parse the line of each magic. Any text gives a parse, or a `UsageError` that shows the right form."""

import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CodeType
from typing import Any

from IPython.core.error import UsageError

from nbgpu._calls.options import Option, whole_number
from nbgpu._magics.advice import DASHES, hint_for, unknown_option
from nbgpu._magics.heading import compile_items
from nbgpu._magics.options import ENV, GPU_DEBUG, GPU_MAP, GPU_POOL, PLAIN_ACTIONS, POOL, Grammar
from nbgpu._magics.words import LIKE_AN_OPTION, Field, Word, evaluate, expand, first_word, outline
from nbgpu._util.errors import OptionError


@dataclass(frozen=True)
class MapLine:
    """The line of a %%gpu_map that has the loop's heading."""

    target: str
    expression: str
    items: CodeType
    """`expression`, for `evaluate_items`."""
    options: dict[str, Any]


def parse_map(line: str, namespace: dict[str, Any]) -> MapLine | dict[str, Any]:
    """The loop's heading with the options; or only these, for a cell that has its own loops."""
    with _usage(GPU_MAP):
        reader = _Reader(GPU_MAP, line, namespace)
        reader.read_options()
        if reader.is_at_end:
            if "background" in reader.options:
                raise OptionError(
                    "--background needs the loop's heading on this line, "
                    "since the bookkeeping of a whole loop runs in the cell."
                )
            return reader.options
        target, expression = reader.read_loop()
        reader.read_to_end()
        items = compile_items(target, expression, namespace)
        options = reader.options
        for key in sorted(options.keys() & {"copy", "explain", "strict"}):
            raise OptionError(
                f"--{key} is for a cell with a whole `for` loop, and no `TARGET in EXPR` on this line."
            )
        if "resume" in options and not options.keys() & {"out", "checkpoint"}:
            raise OptionError(
                "--resume needs earlier results to go on from: add -o NAME or --checkpoint DIR."
            )
        return MapLine(target, expression, items, options)


def parse_options(grammar: Grammar, line: str, namespace: dict[str, Any]) -> dict[str, Any]:
    """The options that a line gives, by their keywords in the Python API."""
    with _usage(grammar):
        reader = _Reader(grammar, line, namespace)
        reader.read_to_end()
        return reader.options


def parse_pool(line: str, namespace: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The action, and the options that the line gives."""
    with _usage(GPU_POOL):
        reader = _Reader(GPU_POOL, line, namespace)
        word, options = reader.read_around_one_word(), reader.options
        action = word.text if word else "start" if options else "status"
        if action not in GPU_POOL.actions:
            hint = f" For {action} workers, write -n {action}." if action.isdecimal() else ""
            raise OptionError(f"`{action}` is not one of {', '.join(GPU_POOL.actions)}.{hint}")
        if options and action in PLAIN_ACTIONS:
            raise OptionError(f"`{action}` takes no options.")
        if isinstance(options.get("gpus"), str):
            options["gpus"] = None if options["gpus"] == "all" else []
        return action, options


def parse_debug(line: str, namespace: dict[str, Any]) -> int | None:
    """The index that the line gives, if any."""
    with _usage(GPU_DEBUG):
        word = _Reader(GPU_DEBUG, line, namespace).read_around_one_word()
        index = Option(("INDEX",), "the index of a failed item, 0 or more", whole_number)
        return None if word is None else whole_number(_convert(index, "INDEX", expand(word.parts, namespace)))


@contextmanager
def _usage(grammar: Grammar) -> Iterator[None]:
    """Turn an `OptionError` into a `UsageError` that shows the magic's form."""
    try:
        yield
    except OptionError as error:
        raise UsageError(
            f"{error}\nForm:    {grammar.magic} {grammar.form}\n"
            f"Example: {grammar.magic} {grammar.example}\nHelp:    {grammar.magic}?"
        ) from None


class _Reader:
    """Moves along a line, and gathers its options."""

    def __init__(self, grammar: Grammar, line: str, namespace: dict[str, Any]) -> None:
        self._grammar = grammar
        self._rest = line.strip()
        self._namespace = namespace
        self.options: dict[str, Any] = {}

    def read_options(self) -> None:
        while self._rest.startswith(tuple(DASHES)):
            name = re.split(r"(?<!-)\s|[=#]", self._rest, maxsplit=1)[0].strip()
            if (option := self._grammar.by_name.get(name)) is None:
                raise unknown_option(self._grammar, name)
            if option.key in self.options and option is not ENV:
                raise OptionError(f"{name} is given twice.")
            self._rest = self._rest[len(name) :]
            value = self._read_value(option, name)
            if option is ENV:
                self.options.setdefault(ENV.key, {}).update([value])
            else:
                self.options[option.key] = value

    @property
    def is_at_end(self) -> bool:
        return self._rest[:1] in ("", "#")

    def read_to_end(self) -> None:
        self.read_options()
        if not self.is_at_end:
            below = " Code goes on the lines below." if self._grammar.magic.startswith("%%") else ""
            raise OptionError(
                f"`{self._rest}` is not an option.{hint_for(self._grammar, self._rest) or below}"
            )

    def read_around_one_word(self) -> Word | None:
        self.read_options()
        if hint := hint_for(self._grammar, self._rest):
            raise OptionError(f"`{self._rest}` is not an option.{hint}")
        word = self._read_word()
        self.read_to_end()
        return word

    def read_loop(self) -> tuple[str, str]:
        """The text of TARGET and of EXPR."""
        loop = re.sub(r"^for\b", "", self._rest)
        shape = outline(loop)
        names = "|".join(self._grammar.by_name)
        ending = re.search(rf":|(?<!\S)(?=(?:{names})(?![^\s=]))|\Z", shape)
        assert ending is not None
        middle = re.search(r"\bin\b", shape[: ending.start()])
        if middle is None:
            hint = hint_for(self._grammar, loop)
            raise OptionError(f"The line needs a loop, `TARGET in EXPR`, with no option inside it.{hint}")
        target, expression = loop[: middle.start()].strip(), loop[middle.end() : ending.start()].strip()
        if not target:
            raise OptionError("A name for the item is missing before `in`.")
        if not expression:
            raise OptionError("The items are missing after `in`.")
        self._rest = loop[ending.end() :].lstrip()
        return target, expression

    def _read_word(self) -> Word | None:
        word = first_word(self._rest)
        self._rest = self._rest[len(word.text) :].lstrip() if word else ""
        return word

    def _read_value(self, option: Option, name: str) -> object:
        is_joined = self._rest.startswith("=")
        self._rest = self._rest[1:] if is_joined else self._rest.lstrip()
        if option.parse is None:
            if is_joined:
                raise OptionError(f"{name} takes no value.")
            return True
        is_missing = self._rest[:1].isspace() or (not is_joined and LIKE_AN_OPTION.match(self._rest))
        if is_missing or (word := self._read_word()) is None:
            raise OptionError(f"{name} needs a value: {option.wants}.")
        parts = word.parts
        if option is ENV:  # The pool fills it in, for each worker.
            parts = tuple("{worker}" if isinstance(p, Field) and p.code == "worker" else p for p in parts)
        value = expand(parts, self._namespace)
        if option is POOL and isinstance(value, str):
            return evaluate(Field(f"--pool {value}", value), self._namespace)
        return _convert(option, name, value)


def _convert(option: Option, name: str, value: object) -> object:
    assert option.parse is not None
    try:
        return value if isinstance(value, str) and value in option.choices else option.parse(value)
    except (TypeError, ValueError, OverflowError):
        raise OptionError(f"{name} must be {option.wants}, not {reprlib.repr(value)}.") from None
