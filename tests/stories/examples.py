"""How many random examples a story tries."""

import os

import pytest


def few_and_many(few, many):
    """Gives a test its `examples`: `few` in the default run, and `many` among the slow tests.

    With NBGPU_TEST_EXAMPLES, the test runs once with that many.
    """
    chosen = os.environ.get("NBGPU_TEST_EXAMPLES")
    counts = [int(chosen)] if chosen else [few, pytest.param(many, marks=pytest.mark.slow)]
    return pytest.mark.parametrize("examples", counts)
