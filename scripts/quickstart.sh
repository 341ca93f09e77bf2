#!/usr/bin/env bash
# Installs nbgpu with its tests into .venv, runs notebooks/quickstart.ipynb and prints its results.
#
#     bash scripts/quickstart.sh [NOTEBOOK]
#
# $PYTHON (default: python3) makes .venv if it is missing. It must be Python 3.10 or later.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-python3}
own=$root/.venv/bin/python

fail() {
    echo "$1" >&2
    exit 1
}

# Looks for pip, since an attempt that failed leaves a .venv without it.
if ! "$own" -m pip --version >/dev/null 2>&1; then
    "$python" -c "import sys; sys.exit(sys.version_info < (3, 10))" ||
        fail "nbgpu needs Python 3.10 or later. Name one, as in: PYTHON=python3.12 bash $0"
    "$python" -m venv "$root/.venv" ||
        fail "Python could not make .venv. On Debian or Ubuntu, first run: sudo apt-get install python3-venv"
fi

echo "Installing into $root/.venv. The first time, this downloads torch and takes some minutes." >&2
(cd "$root" && "$own" -m pip install --quiet --disable-pip-version-check -c constraints.txt -e ".[test]")

exec "$own" "$root/notebooks/run.py" "$@"
