#!/usr/bin/env bash
# Runs the quick part of the tests on conda-forge's builds of the oldest and the newest supported Python.
#
#     scripts/test-pythons.sh                          both
#     scripts/test-pythons.sh 3.10|3.14 [ARGUMENT]...  one of them; pytest arguments replace the quick part
#
# Needs micromamba. Each Python is kept in .venv-VERSION, with a build of torch for the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."

# The unit tests, and the stories about what differs between Pythons and their builds:
# bytecode, syntax trees, pickling, the layout of objects, and shared memory.
quick=(
    tests/{api,checkpoint,code,display,magics,transfer,util}
    tests/stories/test_{type_hints,notebook_classes,notebook_functions,awkward_objects,exceptions}.py
    tests/stories/test_{copied_globals,loop_bookkeeping,pythons_caches,child_processes,released_files}.py
    tests/stories/test_{arrays_and_frames,large_data,mapping_reuse}.py
    tests/stories/test_copy_reuse.py::test_no_change_to_any_kind_of_object_reaches_another_item
    tests/stories/test_copy_reuse.py::test_random_changes_to_random_graphs_reach_no_other_item
    tests/backends/local/posix/test_posix.py::test_idle_processes_never_wake
)
libraries=(hypothesis matplotlib pandas pydantic pyte pytest{,-timeout,-xdist} scikit-learn tensorboard tqdm)

run() {
    local version=$1 torch pins=()
    shift
    case $version in
    # The oldest torch too. ipykernel 7.0 to 7.3 sometimes leave a request unread, and 7.4 needs Python 3.11.
    3.10) torch=2.4.1 pins=("ipykernel<7") ;;
    3.14) torch=2.10.0 ;;
    *)
        echo "Usage: $0 [3.10|3.14 [PYTEST_ARGUMENT]...]" >&2
        exit 2
        ;;
    esac
    local home=$PWD/.venv-$version
    if ! compgen -G "$home/conda-meta/pytorch-$torch-*" >/dev/null; then
        if ! command -v micromamba >/dev/null; then
            echo "micromamba is missing. Install it and put it on PATH: it fetches Python $version." >&2
            exit 1
        fi
        rm -rf "$home"
        micromamba create -q -y -p "$home" --override-channels -c conda-forge \
            "python=$version" pip "pytorch=$torch=cpu*"
    fi
    # Held to the torch that is there, pip cannot fetch one for CUDA.
    "$home/bin/python" -m pip install -q --root-user-action ignore \
        -e . "torch==$torch" "${libraries[@]}" "${pins[@]}"
    [ $# != 0 ] || set -- -q "${quick[@]}"
    "$home/bin/python" -m pytest "$@"
}

if [ $# != 0 ]; then
    run "$@"
else
    failed=0
    for version in 3.14 3.10; do
        bash scripts/test-pythons.sh "$version" || failed=1
    done
    exit "$failed"
fi
