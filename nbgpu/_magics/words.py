"""Splits a magic's line into words, and expands the `{expr}` and `$name` fields in them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbgpu._util.errors import OptionError, type_and_text

_STRING = "|".join(rf"{quote}(?:\\.|[^\\])*?{quote}" for quote in ("'''", '"""', "'", '"'))
_PYTHON_PIECE = re.compile(rf"{_STRING}|.", re.DOTALL)
_DOLLAR_NAME = re.compile(r"\$([^\W\d]\w*(?:\.[^\W\d]\w*)*)")
_CLOSING = {"\u201c": "\u201d", "\u2018": "\u2019"}  # the curly quotes of documents and chat programs
_PASTED_QUOTE = re.compile(f"(?i:r|f|rf|fr)['\"]|[{''.join(_CLOSING)}]")
LIKE_AN_OPTION = re.compile(r"(?<!\S)--?([A-Za-z]\w*)[\w-]*(?![^\s=])")


@dataclass(frozen=True)
class Field:
    """A `{expr}` or `$name` in a word."""

    text: str
    code: str


@dataclass(frozen=True)
class Word:
    """One word of a line. Its `parts` are the characters and fields, without the quotes."""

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
