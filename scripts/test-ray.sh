#!/usr/bin/env bash
# Runs the Ray tests, and then the behaviour tests on a cluster of two nodes, all on this machine.
#
#     scripts/test-ray.sh                       everything
#     scripts/test-ray.sh cluster [ARGUMENT]... only tests/backends/ray, or what these pytest arguments choose
#     scripts/test-ray.sh behaviour [ARGUMENT]...
#
# $PYTHON (default: python3) needs nbgpu's `test` and `ray` extras.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} # the nodes run this tree too

cluster() {
    [ $# != 0 ] || set -- -q tests/backends/ray
    scripts/offline.sh "$python" -m pytest -n 0 "$@"
}

behaviour() {
    [ $# != 0 ] || set -- -q tests/{stories,checkpoint,dataloader} --ignore-glob='*/test_gpu_*.py' \
        --ignore=tests/stories/test_{accelerate,completion,example_notebooks,magics}.py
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
