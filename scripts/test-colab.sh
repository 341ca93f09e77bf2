#!/usr/bin/env bash
# Shows that installing nbgpu changes none of Colab's pins, and runs the tests with them in .venv-colab.
# Arguments, if any, are passed on to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=.venv-colab/bin/python
pins=scripts/colab-pins.txt

"${PYTHON:-python3}" -m venv .venv-colab
"$python" -m pip install -q -r "$pins" -r constraints.txt
before=$("$python" -m pip freeze --exclude nbgpu)

"$python" -m pip install -q . # as a user would: with no constraints
if changed=$(grep -vxFf <("$python" -m pip freeze) <<<"$before"); then
    echo "Installing nbgpu has changed: $changed" >&2
    exit 1
fi
echo "Installing nbgpu has changed none of Colab's pins."

"$python" -m pip install -q -c "$pins" -c constraints.txt -e ".[test]"
"$python" -m pytest -q "$@"
