"""Tab completion of the magics' options."""

import re
from typing import Any

from IPython.core import completer
from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import InteractiveShell

from nbgpu._magics.options import ENV, GPU_MAP, GRAMMARS, PLAIN_ACTIONS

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
    typed, words = _completions(context.text_until_cursor)
    # JupyterLab adds the cell's own words that begin like the letters after the last hyphen, and ranks them
    # above a completion that begins earlier: `--keep-g` would become `--keep-gpu_map`.
    letters = typed.rpartition("-")[2]
    if letters and len(re.findall(rf"\b{re.escape(letters)}", context.full_text)) > 1:
        typed, words = letters, [word[len(typed) - len(letters) :] for word in words]
    return {
        "completions": [completer.SimpleCompletion(word, type="param") for word in words],
        "suppress": True,
        **({"matched_fragment": typed} if words else {}),
    }


def _match_before_ipython_8_6(line: str) -> list[str]:
    shell: Any = get_ipython()
    return _completions(shell.Completer.text_until_cursor)[1]


def _completions(line: str) -> tuple[str, list[str]]:
    """The end of `line`, and what it may become. With nothing, IPython completes names and paths."""
    *before, last = re.sub(r"(?<!\S)(--?[\w-]+)=", r"\1 ", line + "|").split()
    typed = last[:-1]
    if not before or (grammar := _GRAMMARS.get(before[0])) is None:
        return typed, []
    options = grammar.by_name
    used = {options[word] for word in before if word in options} - {ENV}
    unused = [name for name, option in options.items() if option not in used]
    if before[-1] in options and options[before[-1]].wants:
        words = list(options[before[-1]].choices)
    elif grammar.actions and not set(before).isdisjoint(PLAIN_ACTIONS):
        words = []
    elif typed.startswith("-"):
        words = unused
    elif grammar is GPU_MAP:
        words = []
    else:
        actions = [action for action in grammar.actions if len(before) == 1 or action not in PLAIN_ACTIONS]
        words = [*(actions if set(before).isdisjoint(grammar.actions) else ()), *unused]
    return typed, [word for word in words if word.startswith(typed)]
