#!/usr/bin/env bash
# Runs the Ray tests, and then the behaviour tests on a cluster of two nodes, all on this machine.
#
#     scripts/test-ray.sh                       everything
#     scripts/test-ray.sh cluster [ARGUMENT]... only tests/backends/ray, or what these pytest arguments choose
#     scripts/test-ray.sh behaviour [ARGUMENT]...  only the stories below; `behaviour tests/stories` runs all
#
# $PYTHON (default: python3) needs nbgpu's `test` and `ray` extras.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} # the nodes run this tree too

# What can differ on a cluster, where all goes through Ray's actors and its store.
stories=(
    # The routes of data.
    tests/stories/test_{arrays_and_frames,large_data,mapping_reuse,shared_item_data,share,exceptions}.py
    # Lifetimes and deaths.
    tests/stories/test_{worker_deaths,interrupts,timeouts,background,streaming,pool}.py
    # Output, and a worker's questions to the notebook.
    tests/stories/test_{item_output,log_records,metrics,debugging,optuna}.py
    # The user's modules and folder, setup steps, and an item's own processes.
    tests/stories/test_{user_modules,notebook_context,setup_cells,child_processes}.py
    # Whole loops and checkpoints.
    tests/stories/test_{loop_failures,loop_fallback,loop_observation,checkpoints}.py
)

cluster() {
    [ $# != 0 ] || set -- -q tests/backends/ray
    scripts/offline.sh "$python" -m pytest -n 0 "$@"
}

behaviour() {
    [ $# != 0 ] || set -- -q "${stories[@]}"
    NBGPU_TEST_POOL="-n 2 --ray auto" \
        scripts/offline.sh "$python" -m tests.backends.ray.cluster \
        "$python" -m pytest -n 0 -p tests.backends.ray.behaviour "$@"
}

case ${1:-} in
cluster | behaviour) "$@" ;;
"") cluster && behaviour ;;
*)
    echo "Usage: $0 [cluster|behaviour [PYTEST_ARGUMENT]...]" >&2
    exit 2
    ;;
esac
