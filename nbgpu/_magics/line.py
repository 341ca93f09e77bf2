"""Parse the line of each magic. Any text gives a parse, or a `UsageError` that shows the right form."""

import ast
import builtins
import linecache
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

from IPython.core.error import UsageError

from nbgpu._calls.options import Option, whole_number
from nbgpu._magics.advice import DASHES, hint_for, unknown_option
from nbgpu._magics.options import ENV, GPU_DEBUG, GPU_MAP, GPU_POOL, PLAIN_ACTIONS, POOL, Grammar
from nbgpu._util.errors import OptionError, type_and_text

_STRING = "|".join(rf"{quote}(?:\\.|[^\\])*?{quote}" for quote in ("'''", '"""', "'", '"'))
_PYTHON_PIECE = re.compile(rf"{_STRING}|.", re.DOTALL)
_DOLLAR_NAME = re.compile(r"\$([^\W\d]\w*(?:\.[^\W\d]\w*)*)")
_CLOSING = {"\u201c": "\u201d", "\u2018": "\u2019"}  # the curly quotes of documents and chat programs
_PASTED_QUOTE = re.compile(f"(?i:r|f|rf|fr)['\"]|[{''.join(_CLOSING)}]")
_ITEMS_FILE = "<items of %%gpu_map>"
_LIKE_AN_OPTION = re.compile(r"(?<!\S)--?([A-Za-z]\w*)[\w-]*(?![^\s=])")


@dataclass(frozen=True)
class Field:
    """A `{expr}` or `$name` in a word."""

    text: str
    code: str


@dataclass(frozen=True)
class Word:
    text: str
    """As it was typed."""
    parts: tuple[str | Field, ...]


def outline(python: str) -> str:
    """`python` up to its comment, with an `@` for each character in a string or between brackets."""
    return "".join(
        piece if depth == 0 and len(piece) == 1 else "@" * len(piece) for piece, depth in _scan(python)
    )


def _scan(python: str) -> Iterator[tuple[str, int]]:
    """Each string and each other character, with the number of brackets that are open after it."""
    depth = 0
    for match in _PYTHON_PIECE.finditer(python):
        piece = match.group()
        if piece == "#":
            return
        depth = max(0, depth + (piece in ("(", "[", "{")) - (piece in (")", "]", "}")))
        yield piece, depth


def first_word(line: str) -> Word | None:
    """The first word, read as a shell would; but a backslash is itself, for the sake of Windows paths."""
    if line[:1] in ("", "#"):
        return None
    parts: list[str | Field] = []
    opening = _PASTED_QUOTE.match(line)
    at, quote = (opening.end(), _CLOSING.get(opening[0][-1], opening[0][-1])) if opening else (0, "")
    while at < len(line) and (quote or not line[at].isspace()):
        character, step = line[at], 1
        if character == quote or (not quote and character in "'\""):
            quote = "" if quote else character
        elif line.startswith(("{{", "}}", "$$"), at):
            parts.append(character)
            step = 2
        elif field := _field_at(line, at):
            parts.append(field)
            step = len(field.text)
        else:
            parts.append(character)
        at += step
    if quote:
        raise OptionError(f"The quote in `{line}` is never closed.")
    return Word(line[:at], tuple(parts))


def _field_at(line: str, start: int) -> Field | None:
    if name := _DOLLAR_NAME.match(line, start):
        return Field(name.group(), name.group(1))
    if not line.startswith(("{", "${"), start):
        return None
    inside = end = line.index("{", start)
    for piece, depth in _scan(line[inside:]):
        end += len(piece)
        if depth == 0:
            return Field(line[start:end], line[inside + 1 : end - 1].strip())
    raise OptionError(f"The brace in `{line[start:]}` is never closed. For a plain brace, write {{{{.")


def expand(parts: tuple[str | Field, ...], namespace: dict[str, Any]) -> object:
    """A word's text; or the very object, where the word is a single field."""
    values = [part if isinstance(part, str) else evaluate(part, namespace) for part in parts]
    return values[0] if len(values) == 1 else "".join(map(str, values))


def evaluate(field: Field, namespace: dict[str, Any]) -> object:
    try:
        try:
            code = compile(field.code, "<option>", "eval", dont_inherit=True)
        except SyntaxError:  # It may have a format, as {rate:.0e} has.
            code = compile(f'f"""{{{field.code}}}"""', "<option>", "eval", dont_inherit=True)
        return eval(code, namespace)
    except NameError as error:
        raise OptionError(f"`{field.text}` has no value: {error} in the notebook.") from None
    except SyntaxError:
        raise OptionError(f"`{field.text}` is not a Python expression.") from None
    except Exception as error:
        raise OptionError(f"`{field.text}` has no value: {type_and_text(error)}") from None


@dataclass(frozen=True)
class MapLine:
    target: str
    expression: str
    items: CodeType
    """`expression`, for `eval`."""
    options: dict[str, Any]

    def evaluate(self, global_names: dict[str, Any], namespace: dict[str, Any]) -> Any:
        """The value of `expression`. Where `items -seed` cannot be subtracted, an option was meant."""
        try:
            return eval(self.items, global_names, namespace)
        except TypeError as error:
            is_own = error.__traceback__ and (below := error.__traceback__.tb_next) and not below.tb_next
            if not (is_own and "operand type" in str(error) and (suspects := _suspects(self.expression))):
                raise
            with _usage(GPU_MAP):
                raise unknown_option(GPU_MAP, suspects[0][0]) from None


BOTH_FORMS = """Put it above a cell that has a `for` loop, or give it the loop's heading:

    %%gpu_map                     %%gpu_map x in items -o results
    for x in items:               work(x)
        results.append(work(x))
"""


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
        items = _compile_loop(target, expression, namespace)
        options = reader.options
        for key in sorted(options.keys() & {"copy", "explain"}):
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
    with _usage(GPU_DEBUG):
        word = _Reader(GPU_DEBUG, line, namespace).read_around_one_word()
        index = Option(("INDEX",), "the index of a failed item, 0 or more", whole_number)
        return None if word is None else whole_number(_convert(index, "INDEX", expand(word.parts, namespace)))


@contextmanager
def _usage(grammar: Grammar) -> Iterator[None]:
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
        is_missing = self._rest[:1].isspace() or (not is_joined and _LIKE_AN_OPTION.match(self._rest))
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


def _compile_loop(target: str, expression: str, namespace: dict[str, Any]) -> CodeType:
    suspects = _suspects(expression)
    for suspect in suspects:
        if suspect[1] not in namespace and not hasattr(builtins, suspect[1]):
            raise unknown_option(GPU_MAP, suspect[0])
    try:
        _check_loop(target, "()")
    except OptionError as error:
        hint = hint_for(GPU_MAP, target)
        raise OptionError(f"`{target}` cannot be the target of a `for` loop: {error}.{hint}") from None
    try:
        items = _check_loop(target, expression)
    except OptionError as error:
        if stray := _stray_option(expression):
            raise stray from None
        if suspects:
            raise unknown_option(GPU_MAP, suspects[0][0]) from None
        hint = " It is plain Python, so write a name without `$`." if "$" in outline(expression) else ""
        raise OptionError(f"`{expression}` is not a Python expression: {error}.{hint}") from None
    heading = f"for {target} in {expression}:\n"  # for a traceback to show
    linecache.cache[_ITEMS_FILE] = (len(heading), None, [heading], _ITEMS_FILE)
    return compile(ast.Expression(items), _ITEMS_FILE, "eval", dont_inherit=True)


def _suspects(expression: str) -> list[re.Match[str]]:
    """The words that look like options: `items --keep` is sound Python, but seldom meant as such."""
    return [match for match in _LIKE_AN_OPTION.finditer(outline(expression)) if match.start()]


def _stray_option(expression: str) -> OptionError | None:
    """The error for an option that follows sound items, but lacks its hyphens or has other dashes."""
    for gap in re.finditer(r"[\s,]+", outline(expression)):
        items, rest = expression[: gap.start()], expression[gap.end() :]
        if not rest.startswith(("- ", "-- ")) and rest.startswith("-"):
            return None
        if hint := hint_for(GPU_MAP, rest):
            with suppress(OptionError):
                _check_loop("_", items)
                return OptionError(f"`{rest}` is neither an option nor part of the items.{hint}")
    return None


def _check_loop(target: str, expression: str) -> ast.expr:
    """Have Python itself judge the loop's heading, and give the tree of its items."""
    try:
        tree = ast.parse(f"for {target} in {expression}: pass")
        compile(tree, "<loop>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise OptionError(getattr(error, "msg", None) or str(error) or "it is too deeply nested") from None
    assert isinstance(tree.body[0], ast.For)
    return tree.body[0].iter
