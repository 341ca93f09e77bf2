"""Tells whether the code of a call has changed since an earlier one, whatever its comments and layout."""

import functools
from collections.abc import Iterable
from types import CodeType, FunctionType


class CodeVersion:
    """A snapshot of a call's code: its body, and the user's functions that it reaches.

    Every call takes one, so that is cheap; the work is left to `differs_from`.
    """

    def __init__(self, body: object, definitions: Iterable[object]) -> None:
        while isinstance(body, functools.partial):
            body = body.func
        functions = [(each.__qualname__, each) for each in definitions if type(each) is FunctionType]
        functions += [("<body>", body)] if type(body) is FunctionType else []
        self._parts = [(name, each.__code__, _defaults(each)) for name, each in functions]
        self._parts += [("<body>", body, ())] if type(body) is CodeType else []
        self._known: dict[CodeVersion, bool] = {}

    def differs_from(self, earlier: "CodeVersion") -> bool:
        """Whether any function that both have, by name, has been edited.

        One that only this version has need not count, since its caller has changed too.
        """
        if earlier is not self and earlier not in self._known:
            old, new = earlier._by_name, self._by_name
            self._known[earlier] = any(old[name].isdisjoint(new[name]) for name in old.keys() & new.keys())
        return self._known.get(earlier, False)

    @functools.cached_property
    def _by_name(self) -> dict[str, set[object]]:
        found: dict[str, set[object]] = {}  # Lambdas have one name.
        for name, code, defaults in self._parts:
            found.setdefault(name, set()).add((_fingerprint(code), defaults))
        return found


def _defaults(function: FunctionType) -> tuple[object, ...]:
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    return tuple(repr(each) for each in values if type(each) in (bool, int, float, str))


def _fingerprint(code: CodeType) -> object:
    """A code object's instructions, names and constants, without its line numbers and its file's name."""
    constants = (_fingerprint(each) if type(each) is CodeType else repr(each) for each in code.co_consts)
    return code.co_code, code.co_names, tuple(constants)
