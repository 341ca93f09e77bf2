import sys

import pytest

from tests.stories.marks import Marks

# It needs Windows, or Wine: see scripts/test-wine.sh.
collect_ignore = [] if sys.platform == "win32" else ["test_windows.py"]


@pytest.fixture
def marks(notebook):
    return Marks(notebook)
