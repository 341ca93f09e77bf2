#!/usr/bin/env bash
# Runs the tests that drive a real JupyterLab in Chromium. Arguments, if any, are passed on to pytest.
#
# It installs nbgpu's `browser` extra into $PYTHON (default: .venv, made if it is missing) and, on Debian as
# root, Chromium. $CHROMIUM names another browser of that family, and $NBGPU_SCREENSHOTS a folder for pictures.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

[ -n "${CHROMIUM:-}" ] || debian_program chromium chromium fonts-dejavu-core

python=${PYTHON:-.venv/bin/python}
[ -n "${PYTHON:-}" ] || [ -x "$python" ] || python3 -m venv .venv
if ! "$python" -c "import jupyterlab, matplotlib, playwright, pytest_timeout, torch, xdist" 2>/dev/null; then
    "$python" -m pip install -q -c constraints.txt -e ".[browser]"
fi

NBGPU_TEST_BROWSER=1 "$python" -m pytest -n 0 -q tests/browser "$@"
