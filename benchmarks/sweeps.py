"""The steps that measure a sweep: an Optuna search beside `study.optimize`, and the cost of `nbgpu.log`."""

import contextlib
import functools
import math

from benchmarks.bench import check
from benchmarks.contestants import Nbgpu


def search(bench):
    """Pruning makes trials differ in length, so the epochs are counted too."""
    import optuna

    import nbgpu

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    count, objective = bench.scaled(80, 6), functools.partial(bench.cell.objective, steps=bench.scaled(60, 2))

    def rates(optimize, seed, count=count):
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        seconds, _ = bench.timed(lambda: optimize(study, objective, count))
        check(len(study.trials), count)
        again = objective(optuna.trial.FixedTrial(study.best_params))
        check(math.isclose(again, study.best_value, rel_tol=1e-2), True)
        epochs = sum(len(trial.intermediate_values) for trial in study.trials)
        return count / seconds * 60, epochs / seconds * 60

    bench.stop_crews()
    with contextlib.ExitStack() as stack:
        crew = Nbgpu(4, per_gpu=4)
        stack.callback(crew.stop)
        bench.warm_for_training([crew])
        ways = {
            "study.optimize": optuna.Study.optimize,
            "nbgpu": functools.partial(nbgpu.optimize, pool=crew.pool, quiet=True),
        }
        for optimize in ways.values():
            rates(optimize, 0, count=4)
        seeds = range(bench.scaled(3, 1))
        samples = [{who: rates(optimize, seed) for who, optimize in ways.items()} for seed in seeds]
    for who in ways:
        bench.record("search", [each[who][0] for each in samples], who=who)
        bench.record("search-epochs", [each[who][1] for each in samples], who=who)


def log(bench):
    calls = bench.scaled(20_000, 50)
    for kind in ("float", "tensor"):
        results = bench.crew.map(bench.cell.seconds_to_log, [(kind, calls)] * 6)
        check(results.history().loss.tolist(), [0.5] * calls * 6)
        bench.record(f"log-{kind}", results[bench.crew.workers :])  # A worker's first makes its buffers.
