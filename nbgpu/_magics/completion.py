"""Tab completion of the magics' options."""

from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from nbgpu._magics.options import ENV, GRAMMARS, Grammar


def register_completion(shell: InteractiveShell) -> None:
    # The `complete_command` hook is the one way that every IPython from 7 on has.
    for grammar in GRAMMARS:
        shell.set_hook("complete_command", _complete, str_key=grammar.magic)  # type: ignore[no-untyped-call]


def _complete(shell: InteractiveShell, event: Any) -> list[str]:
    grammar = next(each for each in GRAMMARS if each.magic.lstrip("%") == event.command.lstrip("%"))
    return completions(grammar, event.text_until_cursor)


def completions(grammar: Grammar, line: str) -> list[str]:
    """What the last word of `line` may become. With none, IPython completes names and paths."""
    *before, last = (line + "|").split()
    start = last[:-1]
    options = grammar.by_name
    used = {options[word] for word in before if word in options} - {ENV}
    unused = [name for name, option in options.items() if option not in used]
    if not before:
        words = []
    elif before[-1] in options and options[before[-1]].wants:
        words = list(options[before[-1]].choices)
    elif start.startswith("-"):
        words = unused
    elif "TARGET" in grammar.form:
        words = []
    else:
        words = [*(grammar.actions if set(before).isdisjoint(grammar.actions) else ()), *unused]
    return [word for word in words if word.startswith(start)]
