"""Objects as they were at some moment."""

import gc
import weakref

import numpy as np

from nbgpu._capture.mementos import Mementos, content_key, edited

LARGE = 100_000


def settled(*mementos):
    for memento in mementos:
        memento.settle()
    return mementos


def test_an_unchanged_object_comes_back_as_itself():
    config = {"lr": 1, "weights": np.ones(3), "activation": lambda x: x}
    (memento,) = settled(Mementos().of(config))
    assert memento.value() is config


def test_a_changed_object_comes_back_as_it_was_with_its_unchanged_large_parts():
    weights = np.ones(LARGE)
    config = {"lr": 1, "weights": weights}
    memento = Mementos().of(config)
    config["lr"] = 2
    memento.settle()
    assert memento.value()["lr"] == 1 and memento.value()["weights"] is weights


def test_each_state_of_a_reused_buffer_is_opened_once():
    mementos, buffer, taken = Mementos(), np.zeros(LARGE), []
    for value in (1, 1, 2, 3):
        buffer[:] = value
        taken.append(mementos.of([buffer]))
    arrays = [memento.value()[0] for memento in settled(*taken)]
    assert [array[0] for array in arrays] == [1, 1, 2, 3]
    assert arrays[0] is arrays[1] and arrays[3] is buffer


def test_a_batch_is_not_held_beside_its_copy():
    batch = np.arange(LARGE)
    memento, alive = Mementos().of((batch, "label")), weakref.ref(batch)
    del batch
    gc.collect()
    assert alive() is None
    assert memento.value()[0][-1] == LARGE - 1


def test_an_edit_after_settling_marks_the_objects_that_hold_it():
    mementos, shared = Mementos(), np.zeros(LARGE)
    items = [{"data": shared}, {"data": shared}, {"lr": 1}, {"lr": 2}]
    taken = dict(enumerate(settled(*map(mementos.of, items))))
    assert edited(taken) == set()
    shared[0] = items[3]["lr"] = 5
    assert edited(taken) == {0, 1, 3}


def test_a_content_key_follows_the_content_but_for_known_parts():
    known = [1]
    before = content_key([known]), content_key([known], lambda part: part is known)
    assert content_key([[1]]) == before[0]
    known.append(2)
    assert content_key([known]) != before[0]
    assert content_key([known], lambda part: part is known) == before[1]
