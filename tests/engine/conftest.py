import pytest

from tests.engine.marks import Marks


@pytest.fixture
def marks(notebook):
    return Marks(notebook)
