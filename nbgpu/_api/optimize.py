"""`nbgpu.optimize`: Optuna's `study.optimize` on a pool."""

import math
import numbers
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from nbgpu._api.pool import Pool, workers_of
from nbgpu._api.results import Results
from nbgpu._calls.options import ItemOptions, checked
from nbgpu._capture.work import Work
from nbgpu._devices import identity
from nbgpu._util import is_whole
from nbgpu._util.errors import OptionError, warn
from nbgpu._util.frames import without_own_frames

if TYPE_CHECKING:
    import optuna

_ELSEWHERE = {
    "checkpoint": "Give the study a storage: optuna.create_study(storage=..., load_if_exists=True).",
    "resume": "To go on with a study, pass it again.",
    "background": "Call it in a thread of your own.",
    "show_progress_bar": "The panel shows the progress, unless quiet=True.",
    "gc_after_trial": "A trial's variables go when it ends. For a new process each time, use isolate=True.",
}


@without_own_frames
def optimize(
    study: "optuna.Study",
    objective: Callable[[Any], Any],
    n_trials: int | None = None,
    timeout: float | None = None,
    *,
    catch: Iterable[type[Exception]] | type[Exception] = (),
    callbacks: Iterable[Callable[[Any, Any], Any]] | None = None,
    pool: Pool | None = None,
    **options: Any,
) -> None:
    """Run the trials of an Optuna study on all GPUs, as `study.optimize` would run them here.

    A trial starts whenever a worker is free. Afterwards `nbgpu.last()` has a slot for each.

    Args:
        study: It stays in the notebook, with its storage, sampler and pruner.
        objective: Takes a trial, and returns its value. It runs in the workers, as a map's function does.
        n_trials: How many trials to run. Default: until `timeout`, `study.stop()` or an interrupt.
        timeout: The seconds, from the first trial, after which no other starts. Running ones finish.
        catch: The exceptions that fail a trial and let the search go on.
        callbacks: Each is called in the notebook as `callback(study, trial)`, after every trial.
        pool: The `Pool` to use in place of the default one.
        options: `keep_going`, `retries`, `seed`, `share`, `isolate` and `quiet`, as for `nbgpu.map`.
    """
    if not isinstance(study, getattr(sys.modules.get("optuna"), "Study", ())):
        raise OptionError(
            f"The first argument must be an optuna.Study, not a {type(study).__name__}: "
            "nbgpu.optimize(optuna.create_study(), objective, n_trials=20)."
        )
    kinds = tuple(catch) if isinstance(catch, Iterable) else (catch,)
    _check(objective, n_trials, timeout, kinds)
    for name in sorted(options.keys() & _ELSEWHERE.keys()):
        raise OptionError(f"nbgpu.optimize has no option {name!r}. {_ELSEWHERE[name]}")
    chosen = checked({"to": "cpu", **options}, "nbgpu.optimize", ItemOptions)
    kinds, callbacks = (Exception,) if chosen["keep_going"] else kinds, list(callbacks or ())
    if identity.own is not None:  # The other workers are taken.
        return study.optimize(objective, n_trials, timeout, catch=kinds, callbacks=callbacks)
    from nbgpu._search.driver import Limits, Search

    owner = getattr(objective, "__self__", objective)
    if any(getattr(callback, "__self__", callback) is owner for callback in callbacks):
        warn(
            "The objective and a callback belong to one object, but each trial has its own copy of it: the "
            "callback sees nothing that a trial stores there. Use trial.set_user_attr for that."
        )
    limits = Limits(
        math.inf if n_trials is None else n_trials, math.inf if timeout is None else timeout, kinds
    )
    Search(workers_of(pool), study, Work.of(objective, "item"), limits, callbacks, chosen, Results()).run()


def _check(objective: object, n_trials: Any, timeout: Any, kinds: tuple[object, ...]) -> None:
    if not callable(objective):
        raise OptionError(f"objective must be a function of a trial, not a {type(objective).__name__}.")
    if n_trials is not None and not (is_whole(n_trials) and n_trials >= 0):
        raise OptionError(f"n_trials must be a whole number, 0 or more, not {n_trials!r}.")
    if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) >= 0):
        raise OptionError(f"timeout must be a number of seconds, not {timeout!r}.")
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise OptionError(f"catch must hold classes of exceptions, such as ValueError, not {kinds!r}.")
