"""Tab completion of the magics' options."""

from typing import Any

from IPython.core import completer
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from nbgpu._magics.options import ENV, GPU_MAP, GRAMMARS

_GRAMMARS = {grammar.magic: grammar for grammar in GRAMMARS}


def register_completion(shell: InteractiveShell) -> None:
    # The `complete_command` hook would be simpler, but Jedi's names get mixed in: `--keep-getattr`.
    matcher: Any
    if hasattr(completer, "context_matcher"):
        matchers, matcher = shell.Completer.custom_matchers, completer.context_matcher()(_match)
    else:
        matchers, matcher = shell.Completer.magic_arg_matchers, _match_before_ipython_8_6
    if matcher not in matchers:
        matchers.append(matcher)


def _match(context: Any) -> Any:
    words = _completions(context.text_until_cursor)
    return {
        "completions": [completer.SimpleCompletion(word, type="param") for word in words],
        "suppress": True,
    }


def _match_before_ipython_8_6(line: str) -> list[str]:
    shell: Any = get_ipython()
    return _completions(shell.Completer.text_until_cursor)


def _completions(line: str) -> list[str]:
    """What the last word of `line` may become. With none, IPython completes names and paths."""
    *before, last = (line + "|").split()
    if not before or (grammar := _GRAMMARS.get(before[0])) is None:
        return []
    start = last[:-1]
    options = grammar.by_name
    used = {options[word] for word in before if word in options} - {ENV}
    unused = [name for name, option in options.items() if option not in used]
    if before[-1] in options and options[before[-1]].wants:
        words = list(options[before[-1]].choices)
    elif start.startswith("-"):
        words = unused
    elif grammar is GPU_MAP:
        words = []
    else:
        words = [*(grammar.actions if set(before).isdisjoint(grammar.actions) else ()), *unused]
    return [word for word in words if word.startswith(start)]
