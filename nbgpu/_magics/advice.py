"""Finds the option that a wrong word on a magic's line was meant to be, and points to it."""

import difflib
import re

from nbgpu._calls.options import usual_key
from nbgpu._magics.options import GPU_ALL, GPU_DEBUG, GPU_MAP, GPU_POOL, GRAMMARS, Grammar
from nbgpu._util.errors import OptionError

DASHES = "-\u2010\u2011\u2012\u2013\u2014\u2015\u2212"  # Documents and chat programs put these for hyphens.
_HYPHENS = str.maketrans(dict.fromkeys(DASHES, "-"))
_LOOSE_NAME = re.compile(rf"(?:[{DASHES}]+ ?)?[A-Za-z][{DASHES}\w]*(?![^\s=:,])(?! =)")


def unknown_option(grammar: Grammar, name: str) -> OptionError:
    """The error for a word that begins with a dash, and is none of the magic's options."""
    known = f" It has {', '.join(grammar.by_name)}." if grammar.options else ""
    advice = _advice(grammar, name, may_guess=True)
    if not advice or (len(grammar.options) == 1 and "Did you mean" not in advice):
        advice = known + advice
    return OptionError(f"{grammar.magic} has no option {name}.{advice}")


def hint_for(grammar: Grammar, text: str) -> str:
    """A sentence, where `text` begins with an option that lacks its hyphens, as `seed=3` does; or else ""."""
    name = _LOOSE_NAME.match(text)
    return _advice(grammar, name[0], may_guess=name[0][0] in DASHES) if name else ""


def _advice(grammar: Grammar, name: str, *, may_guess: bool) -> str:
    word = name.translate(_HYPHENS).strip("- ").lower()
    advice = _for_key(grammar, usual_key(word)) or (_guess(grammar, word) if may_guess else "")
    if advice and name != name.translate(_HYPHENS):
        advice += " Type plain hyphens: this line has a typographic dash."
    return advice


def _for_key(grammar: Grammar, key: str) -> str:
    """Where the option with this keyword is, among all the magics."""
    if grammar is GPU_DEBUG:
        return ""
    if key == "device":
        if grammar is GPU_POOL:
            return " Did you mean --gpus? Write --gpus 0 for one GPU, or --gpus none for the CPU."
        landing = " To bring the results to the CPU, write --to cpu." if _name(grammar, "to") else ""
        return f"{landing} To choose where the code runs, use %gpu_pool --gpus 0 or --gpus none before it."
    if name := _name(grammar, key):
        return f" Did you mean {'-o or --out' if key == 'out' else name}?"
    if name := _name(GPU_POOL, key):
        some = " To use only some of them, write --on 0,2." if grammar is GPU_ALL else ""
        return f" Choose the workers in a cell before it, with %gpu_pool {name}.{some}"
    owners = [each for each in GRAMMARS if _name(each, key)]
    if not owners:
        return ""
    return f" {_name(owners[0], key)} is an option of {' and '.join(each.magic for each in owners)}."


def _guess(grammar: Grammar, word: str) -> str:
    """Advice for a word that is cut short, mistyped or joined to its value."""
    names = {name.strip("-"): name for name in grammar.by_name}
    if longer := [name for each, name in names.items() if word and each.startswith(word)]:
        return f" Did you mean {' or '.join(longer)}?"
    if close := difflib.get_close_matches(word, names, n=1, cutoff=0.7):
        return f" Did you mean {names[close[0]]}?"
    others = ["workers", "device", *(each.strip("-") for each in (*GPU_MAP.by_name, *GPU_POOL.by_name))]
    close = difflib.get_close_matches(word, others, n=1, cutoff=0.8)
    stem = close[0] if close else word.rstrip("0123456789,")
    return _for_key(grammar, "processes" if stem == "j" else usual_key(stem))  # as in `make -j4`


def _name(grammar: Grammar, key: str) -> str | None:
    return next((option.names[-1] for option in grammar.options if option.key == key), None)
