"""Runs an Optuna objective in a worker, with stand-ins for the notebook's trial and study."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import optuna

from nbgpu._environment import to_notebook
from nbgpu._protocol.messages import BeginTrial, Question, UseStudy
from nbgpu._transfer.deserializer import unpack
from nbgpu._transfer.exceptions import PackedError, unpack_error
from nbgpu._transfer.serializer import pack


def run_trial(objective: Callable[[Any], object], index: int) -> tuple[bool, object]:
    """Whether the trial was pruned, and otherwise its value."""
    _ask(BeginTrial(index))
    try:
        return False, objective(RemoteTrial(index))
    except optuna.TrialPruned:
        return True, None


def _ask(question: Question) -> Any:
    answer = to_notebook.ask(question)
    if isinstance(answer, PackedError):
        raise unpack_error(answer)
    return unpack(answer)


def _call(index: int | None, name: str, /, *args: Any, **keywords: Any) -> Any:
    return _ask(UseStudy(index, name, pack((args, keywords))))


class _Remote:
    """Forwards what is public in Optuna's class. It inherits from that only for `isinstance`."""

    _original: type
    _index: int | None = None  # of the trial's item

    def __getattribute__(self, name: str) -> Any:
        cls = type(self)
        if name in ("storage", "_storage"):
            raise AttributeError(
                "A study's storage stays in the notebook. Use the trial's or study's methods."
            )
        if name.startswith("_") or name in vars(cls) or name in vars(self):
            return super().__getattribute__(name)
        if inspect.isfunction(getattr(cls._original, name, None)):
            return functools.partial(_call, self._index, name)
        return _ask(UseStudy(self._index, name, None))


class RemoteStudy(_Remote, optuna.Study):
    _original = optuna.Study

    def __init__(self) -> None:
        pass

    def __reduce__(self) -> Any:
        return RemoteStudy, ()


class RemoteTrial(_Remote, optuna.Trial):
    _original = optuna.Trial

    def __init__(self, index: int) -> None:
        self._index, self.study = index, RemoteStudy()

    def __reduce__(self) -> Any:
        return RemoteTrial, (self._index,)

    def report(self, value: Any, step: int) -> None:
        _call(self._index, "report", value.item() if hasattr(value, "item") else value, step)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """The notebook answers with a position, so the choice is the objective's own object."""
        choices = tuple(choices)
        return choices[_call(self._index, "suggest_categorical", name, choices)]
