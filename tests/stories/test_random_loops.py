"""A random loop ends as its plain run does. Under `--strict` it may raise, and leaves nothing wrong."""

import os

import pytest
from hypothesis import HealthCheck, assume, given, seed, settings

from tests.stories.examples import few_and_many
from tests.stories.loop_bodies import BEFORE, LASTING, PRIVATE, TOOLBOX, loops

# Each function does a whole run, since a round trip to the kernel takes longer than these loops.
RUNS = f"""
import functools, json, random, numpy as np, torch

def identities(objects):
    "Which of the objects are one and the same as something that the loop has stored."
    stored = [*rows, *out, winner]
    return [[one is two for two in stored] for one in objects if isinstance(one, list | dict)]

def describe(expression):
    return json.dumps(eval(expression, globals()), default=lambda each: each.tolist())

def lasting_variables():
    return {{expression: describe(expression) for expression in {LASTING!r}}}

def all_variables():
    private = {{name: describe(name) for name in {PRIVATE!r} if name in globals()}}
    shared = describe("identities([globals().get('row'), globals().get('record')])")
    return {{**lasting_variables(), **private, "identities": shared, "passes": len(pids)}}

def start():
    for name in {PRIVATE!r}:
        globals().pop(name, None)
    globals()["pids"] = []
    get_ipython().run_cell({BEFORE!r}, silent=True).raise_error()

def run_plainly(loop):
    "Give the variables at the end, and the lasting ones after each whole number of passes."
    stages = []
    def staged(items):
        for item in items:
            stages.append(lasting_variables())
            yield item
    start()
    globals()["staged"] = staged
    try:
        exec(loop.replace("enumerate(records)", "staged(enumerate(records))"), globals())
    except OverflowError:
        return None
    return all_variables(), [*stages, lasting_variables()]

def run_mapped(loop):
    "Give the variables at the end, and whether the passes ran in the workers, but for at most one."
    start()
    get_ipython().run_cell_magic("gpu_map", "-q", loop)
    in_notebook = pids.count(os.getpid())
    return all_variables(), in_notebook <= 1 and in_notebook < len(pids)

def run_strictly(loop):
    "Give the error's message or None, the variables, and the number of passes that ran in the notebook."
    start()
    try:
        get_ipython().run_cell_magic("gpu_map", "-q --strict", loop)
    except nbgpu.Error as error:
        return str(error), lasting_variables(), pids.count(os.getpid())
    return None, all_variables(), pids.count(os.getpid())
"""


@pytest.fixture
def for_random_loops(notebook, write, examples):
    """Calls `check(loop, ending, stages)` for random loops, with what `run_plainly` gives for each."""
    write("toolbox", TOOLBOX)
    notebook.run(RUNS)

    def search(check, *, is_independent):
        @seed(int(os.environ.get("NBGPU_TEST_SEED", 12)))
        @settings(
            max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck)
        )
        @given(loops(is_independent=is_independent))
        def check_one(loop):
            plain = notebook.value(f"run_plainly({loop!r})")
            assume(plain)  # now and then a number outgrows its array
            check(loop, *plain)

        check_one()

    return search


@pytest.mark.timeout(600)
@few_and_many(20, 150)
def test_an_independent_loop_ends_as_the_plain_one_and_runs_in_the_workers(notebook, for_random_loops):
    in_workers, in_notebook = [], []

    def check(loop, ending, stages):
        variables, was_in_workers = notebook.value(f"run_mapped({loop!r})")
        assert variables == ending
        (in_workers if was_in_workers else in_notebook).append(loop)

    for_random_loops(check, is_independent=True)
    assert len(in_workers) >= 9 * len(in_notebook), "\n\n".join(sorted(in_notebook, key=len))


@pytest.mark.timeout(600)
@few_and_many(20, 150)
def test_a_dependent_loop_ends_as_the_plain_one(notebook, for_random_loops):
    def check(loop, ending, stages):
        variables, _ = notebook.value(f"run_mapped({loop!r})")
        assert variables == ending

    for_random_loops(check, is_independent=False)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("is_independent", [True, False])
@few_and_many(10, 75)
def test_a_strict_loop_ends_as_the_plain_one_or_stops_between_two_passes(
    notebook, for_random_loops, is_independent
):
    def check(loop, ending, stages):
        message, variables, passes_in_notebook = notebook.value(f"run_strictly({loop!r})")
        assert passes_in_notebook == 0
        if message is None:
            assert variables == ending
        else:
            assert variables in stages, message

    for_random_loops(check, is_independent=is_independent)
