"""A random loop ends as its plain run does, or is refused by the name of one of its variables."""

import os
import re

import pytest
from hypothesis import HealthCheck, given, seed, settings

from tests.stories.examples import few_and_many
from tests.stories.loop_bodies import BEFORE, CHECK, loops

# One cell does it all, since a round trip to the kernel takes longer than these loops.
COMPARE = f"""
import json, numpy as np
def compare(loop):
    def ending(run):
        for name in ("a", "b", "c", "j", "row", "other", "v"):
            globals().pop(name, None)
        exec({BEFORE!r}, globals())
        try:
            run()
        except nbgpu.Error as error:
            return "refused", str(error)
        return "ended", eval({CHECK!r}, globals())
    plain = ending(lambda: exec(loop, globals()))
    return plain, ending(lambda: get_ipython().run_cell_magic("gpu_map", "-q", loop))
"""


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("is_independent", "least_accepted"), [(True, 0.9), (False, 0.3)])
@few_and_many(20, 60)
def test_a_random_loop_is_right_or_refused(notebook, examples, is_independent, least_accepted):
    notebook.run(COMPARE)
    accepted = []

    @seed(int(os.environ.get("NBGPU_TEST_SEED", 12)))
    @settings(
        max_examples=examples,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(loops(is_independent=is_independent))
    def check(loop):
        plain, (ending, outcome) = notebook.value(f"compare({loop!r})")
        accepted.append(ending == "ended")
        if ending == "ended":
            assert (ending, outcome) == plain
        else:
            name = re.search(r"`(\w+)", outcome)[1]
            assert name in BEFORE + loop and re.search(r"line \d+: ", outcome), outcome

    check()
    print(f"{sum(accepted)} of {len(accepted)} were accepted")
    assert sum(accepted) >= least_accepted * len(accepted)
