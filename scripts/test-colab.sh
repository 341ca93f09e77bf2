#!/usr/bin/env bash
# Shows that installing nbgpu changes none of Colab's pins, and runs the tests of what can differ with them.
# Pytest arguments, if any, replace that choice of tests.
#
# Needs micromamba. Colab's Python is kept in .venv-colab, with a build of torch for the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh
pins=scripts/colab-pins.txt

chosen=(
    "${unit_tests[@]}"
    # IPython 7: magics, tracebacks, the debugger, the user's modules, and the source of cells.
    tests/stories/test_{magics,pool_magics,exceptions,failed_items,debugging,user_modules}.py
    # ipykernel 6 and jupyter_client 7: output, display, signals, and a kernel's end.
    tests/stories/test_{item_output,loop_output,log_records,page,shown_values,interrupts,background,notebook_exit}.py
    tests/backends/local/test_kernel.py
    # Colab's tqdm and cloudpickle, and Python 3.13.
    tests/stories/test_{awkward_objects,notebook_classes,notebook_functions,type_hints}.py
    tests/stories/test_{pythons_caches,copied_globals,loop_bookkeeping,loop_observation,released_files}.py
    tests/stories/test_other_machines.py::test_on_colab_a_refused_download_tells_how_to_pass_the_secret
    # On this Python, IPython 7 itself can neither load autoreload nor read `name = !command`.
    -k "not autoreload and not use_ipython_syntax"
)

cpu_python "$PWD/.venv-colab" 3.13 2.10.0
pip_install -r "$pins"
before=$("$python" -m pip freeze --exclude nbgpu)

pip_install . # as a user would: without the pins
if changed=$(grep -vxFf <("$python" -m pip freeze) <<<"$before"); then
    echo "Installing nbgpu has changed: $changed" >&2
    exit 1
fi
echo "Installing nbgpu has changed none of Colab's pins."

pip_install -c "$pins" -e . "${test_libraries[@]}"
[ $# != 0 ] || set -- -q "${chosen[@]}"
# Python 3.13 deprecates three things that jupyter_client 7.4 does.
"$python" -m pytest "$@" \
    -W "ignore:datetime.datetime.utcnow() is deprecated:DeprecationWarning:jupyter_client.session" \
    -W "ignore:There is no current event loop:DeprecationWarning:jupyter_client.utils" \
    -W "ignore:Parsing dates involving a day of month:DeprecationWarning"
