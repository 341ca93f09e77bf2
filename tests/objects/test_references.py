"""The quick count of references agrees with Python's."""

import numpy  # noqa: F401 (it makes the quick way possible)
import pytest

from nbgpu._objects.references import reference_counter


@pytest.mark.parametrize("number", [3, 3000])
@pytest.mark.parametrize("position", [0, 1, -1])
def test_one_more_reference_to_any_object_shows(number, position):
    objects = [make() for make in (dict, set, lambda: bytearray(9999)) for _ in range(number // 3)]
    count = reference_counter(objects)
    before = count()
    assert count() == before
    holder = [objects[position]]
    assert count() != before
    holder.clear()
    assert count() == before
