#!/usr/bin/env bash
# Runs the tests of what differs between Pythons, on conda-forge's builds of the oldest and the newest.
#
#     scripts/test-pythons.sh                          both
#     scripts/test-pythons.sh 3.10|3.14 [ARGUMENT]...  one of them; pytest arguments replace the chosen tests
#
# Needs micromamba. Each Python is kept in .venv-VERSION, with a build of torch for the CPU.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

# Bytecode, syntax trees, pickling, the layout of objects, and shared memory.
chosen=(
    "${unit_tests[@]}"
    tests/stories/test_{type_hints,notebook_classes,notebook_functions,awkward_objects,exceptions}.py
    tests/stories/test_{copied_globals,loop_bookkeeping,pythons_caches,child_processes,released_files}.py
    tests/stories/test_loop_{fallback,observation,files}.py
    tests/stories/test_{arrays_and_frames,large_data,mapping_reuse}.py
    tests/stories/test_copy_reuse.py::test_no_change_to_any_kind_of_object_reaches_another_item
    tests/stories/test_copy_reuse.py::test_random_changes_to_random_graphs_reach_no_other_item
    tests/backends/local/posix/test_posix.py::test_idle_processes_never_wake
)

run() {
    local version=$1 pins=()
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
    cpu_python "$PWD/.venv-$version" "$version" "$torch"
    pip_install -e . "${test_libraries[@]}" "${pins[@]}"
    [ $# != 0 ] || set -- -q "${chosen[@]}"
    "$python" -m pytest "$@"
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
