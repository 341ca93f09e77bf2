"""Runs an Optuna objective in a worker, with stand-ins for the notebook's trial, study and storage."""

import functools
import inspect
import pickle
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import optuna

from nbgpu._environment import to_notebook
from nbgpu._libraries.optuna import IDS, STORAGE
from nbgpu._objects.kinds import MACHINERY
from nbgpu._protocol.messages import Question
from nbgpu._search.questions import BeginTrial, UseStudy
from nbgpu._transfer.pickling.deserializer import unpack
from nbgpu._transfer.pickling.exceptions import PackedError, unpack_error
from nbgpu._transfer.pickling.serializer import pack

_ENDED = -1  # in place of a trial's index


def run_trial(objective: Callable[[Any], object], index: int) -> tuple[bool, object]:
    """Whether the trial was pruned, and otherwise its value."""
    _ask(BeginTrial(index))
    trial, _Remote._in_objective = RemoteTrial(index), True
    try:
        return False, objective(trial)
    except optuna.TrialPruned:
        return True, None
    finally:
        trial._index, _Remote._in_objective = _ENDED, False


def _ask(question: Question) -> Any:
    answer = to_notebook.ask(question)
    if isinstance(answer, PackedError):
        raise unpack_error(answer)
    return unpack(answer)


def _call(index: int | None, name: str, /, *args: Any, **keywords: Any) -> Any:
    return _ask(UseStudy(index, name, pack((args, keywords))))


class _Remote:
    """Forwards what is public in Optuna's class. It inherits from that only for `isinstance`."""

    _in_objective: ClassVar[bool] = False
    _original: ClassVar[type]
    _index: int | None = None  # of the trial's item

    def __getattribute__(self, name: str) -> Any:
        cls = type(self)
        if name in ("storage", STORAGE):
            return _RemoteStorage()
        if (name.startswith("_") and name not in IDS) or name in vars(cls) or name in vars(self):
            return super().__getattribute__(name)
        if inspect.isfunction(getattr(cls._original, name, None)):
            return functools.partial(_call, self._index, name)
        return _ask(UseStudy(self._index, name, None))

    def __deepcopy__(self, memo: object = None) -> Any:
        """A copy of a callback or of a model's settings still reports to the notebook."""
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> Any:
        """What the objective saves is the real thing as it is now, which opens without nbgpu."""
        if self._in_objective:
            return pickle.loads, (_ask(UseStudy(self._index, None, None)),)
        return type(self), () if self._index is None else (_ENDED,)


class _RemoteStorage:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(optuna.storages.BaseStorage, name):
            raise AttributeError(f"The study's storage stays in the notebook, and lends no `{name}`.")
        return functools.partial(_call, None, f"{STORAGE}.{name}")


class RemoteStudy(_Remote, optuna.Study):
    _original = optuna.Study

    def __init__(self) -> None:
        pass


class RemoteTrial(_Remote, optuna.Trial):
    _original = optuna.Trial

    def __init__(self, index: int) -> None:
        self._index, self.study = index, RemoteStudy()

    def report(self, value: Any, step: int) -> None:
        _call(self._index, "report", value.item() if hasattr(value, "item") else value, step)

    def suggest_categorical(self, name: str, choices: Sequence[Any]) -> Any:
        """The notebook answers with a position, so the choice is the objective's own object."""
        choices = tuple(choices)
        return choices[_call(self._index, "suggest_categorical", name, choices)]


MACHINERY.append(__name__)  # A stand-in has no state of its own, and reading it would ask the notebook.
