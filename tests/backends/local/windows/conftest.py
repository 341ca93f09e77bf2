"""These tests need Windows, or Wine: see scripts/test-wine.sh."""

import sys

collect_ignore_glob = [] if sys.platform == "win32" else ["test_*.py"]
