"""The notebook's study and its trials, as the workers' stand-ins reach them."""

import contextlib
import operator
import pickle
from collections.abc import Iterator
from typing import Any

import optuna

from nbgpu._checkpoint.keys import keys_of
from nbgpu._search.questions import UseStudy
from nbgpu._search.remote_trial import RemoteStudy
from nbgpu._transfer.pickling.deserializer import unpack
from nbgpu._transfer.pickling.pickler import is_plain
from nbgpu._util.errors import Error


def use(study: optuna.Study, trial: optuna.Trial | None, question: UseStudy) -> object:
    """Do what a stand-in asks of that trial, or for None of the study."""
    target = study if trial is None else trial
    if question.name is None:
        return pickle.dumps(target)
    value = operator.attrgetter(question.name)(target)
    if question.arguments is None:
        return value
    args, keywords = unpack(question.arguments)
    if question.name != "suggest_categorical":
        return value(*args, **keywords)
    choices = _as_before(study, *args)
    return choices.index(value(args[0], choices))


def _as_before(study: optuna.Study, name: str, choices: tuple[Any, ...]) -> tuple[Any, ...]:
    """An earlier trial's choices, if these are copies of them. Optuna would take copies for other choices."""
    if is_plain(choices):
        return choices
    trials = study.get_trials(deepcopy=False)
    distribution = next((each.distributions[name] for each in trials if name in each.distributions), None)
    earlier: tuple[Any, ...] = getattr(distribution, "choices", ())
    with contextlib.suppress(Error):  # Their content cannot be read.
        if keys_of(earlier)[0] == keys_of(choices)[0]:
            return earlier
    return choices


@contextlib.contextmanager
def sent_as_stand_in(study: optuna.Study) -> Iterator[None]:
    """Have an objective that names the study reach the real one, and no stale copy."""
    vars(study)["__reduce_ex__"] = lambda protocol: (RemoteStudy, ())
    try:
        yield
    finally:
        del vars(study)["__reduce_ex__"]
