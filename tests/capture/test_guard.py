"""Whether variables are still as the workers have them."""

import itertools

import numpy as np
import pytest

from nbgpu._capture import guard as guard_module
from nbgpu._capture.guard import UNBOUND, Guard
from nbgpu._objects.leniency import Leniency


def watching(leniency=None, **variables):
    guard = Guard(leniency)
    guard.watch({name: [value] for name, value in variables.items()})
    return guard


def test_it_names_what_has_been_bound_anew_deleted_or_bound_at_last():
    namespace = {"same": [1], "rebound": [1], "deleted": [1]}
    guard = Guard()
    guard.watch_names(namespace, {**namespace, "late": UNBOUND, "never": UNBOUND})
    assert guard.rebound() == []
    namespace.update(rebound=[1], late=0)
    del namespace["deleted"]
    assert guard.rebound() == ["rebound", "deleted", "late"]


@pytest.mark.parametrize(("leniency", "names"), [(None, ["x"]), (Leniency, [])])
def test_an_equal_constant_is_a_change_only_without_leniency(leniency, names):
    namespace = {"x": 0.0}
    guard = Guard(leniency)
    guard.watch_names(namespace, dict(namespace))
    namespace["x"] = -0.0
    assert guard.rebound() == names


def test_it_names_every_variable_that_holds_a_changed_object():
    inner = [1]
    guard = watching(one={"part": inner}, other=[2], two=(inner,))
    assert guard.changed() == []
    inner.append(2)
    assert guard.changed() == ["one", "two"]


def test_an_answer_holds_until_it_looks_again():
    config = {"lr": 1}
    guard = watching(config=config)
    assert guard.is_unchanged("config")
    config["lr"] = 2
    assert guard.is_unchanged("config")
    guard.look_again()
    assert not guard.is_unchanged("config")


def test_watching_a_key_again_does_not_hide_a_change():
    scores = []
    guard = watching(scores=scores)
    scores.append(1)
    guard.watch({"scores": [scores]})
    assert guard.changed() == ["scores"]


def test_large_variables_are_checked_on_demand_and_when_their_time_has_come(monkeypatch):
    monkeypatch.setattr(guard_module, "perf_counter", itertools.count().__next__)  # Each look takes 1 s.
    table = np.zeros(1 << 20)
    guard = watching(table=table)
    table[0] = 1
    assert not guard.is_small("table")
    assert (guard.changed(), guard.changed(thorough=True)) == ([], ["table"])
    assert [guard.changed() for _ in range(60)].count(["table"]) == 1


@pytest.mark.parametrize(("with_parts", "names"), [(False, ["state"]), (True, [])])
def test_an_exempt_object_may_change(with_parts, names):
    row = [1]
    rows = [row]
    guard = watching(state={"rows": rows})
    guard.exempt(rows, with_parts=with_parts)
    rows.append([2])
    assert guard.changed() == []
    row.append(3)
    assert guard.changed() == names


def test_an_accepted_change_is_forgotten_but_no_other():
    one, other = [], []
    guard = watching(one=one, other=other)
    one.append(1)
    other.append(1)
    guard.accept(one)
    assert guard.changed() == ["other"]
    one.append(2)
    assert guard.changed() == ["one", "other"]
