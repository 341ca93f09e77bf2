# What the test scripts share. They source it from the root of the checkout.

# Runs an installer while no other script runs the same one. CI runs several scripts at once.
in_turn() {
    if command -v flock >/dev/null; then
        flock --close "${TMPDIR:-/tmp}/nbgpu-$(basename "$1")-$(id -u).lock" "$@"
    else
        "$@"
    fi
}

# debian_program PROGRAM PACKAGE...: installs the packages if the program is missing.
debian_program() {
    local program=$1
    shift
    command -v "$program" >/dev/null && return
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "$program is missing. Install it, for example with: sudo apt-get install $*" >&2
        exit 1
    fi
    in_turn apt-get update -qq
    DEBIAN_FRONTEND=noninteractive in_turn apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# conda_environment FOLDER ARGUMENT...: makes a new environment there, from conda-forge.
conda_environment() {
    if ! command -v micromamba >/dev/null; then
        echo "micromamba is missing. Install it and put it on PATH: it fetches the Python for $1." >&2
        exit 1
    fi
    rm -rf "$1"
    in_turn micromamba create -q -y --override-channels -c conda-forge -p "$@"
}

# cpu_python FOLDER VERSION TORCH: sets $python to that Python, with that torch built for the CPU.
# It is kept in the folder. Install into it with `pip_install`.
cpu_python() {
    python=$1/bin/python torch=$3
    if ! compgen -G "$1/conda-meta/pytorch-$torch-*_py${2/./}*" >/dev/null; then
        conda_environment "$1" "python=$2" pip "pytorch=$torch=cpu*"
    fi
}

# Held to the torch that is there, pip cannot fetch one for CUDA.
pip_install() {
    "$python" -m pip install -q --root-user-action ignore "torch==$torch" "$@"
}

# All that the unit tests and the lighter stories need.
test_libraries=(
    hypothesis matplotlib optuna pandas pydantic pyte pytest{,-timeout,-xdist} scikit-learn tensorboard tqdm
)

# The folders of unit tests, whatever they are called. Left out are those whose tests start many
# processes, and depend on the system more than on the versions of Python and IPython.
unit_tests=()
for folder in tests/*/; do
    case $folder in
    tests/stories/ | tests/browser/ | tests/backends/ | tests/check/ | tests/devices/ | */__pycache__/) ;;
    *) unit_tests+=("$folder") ;;
    esac
done
