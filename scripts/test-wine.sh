#!/usr/bin/env bash
# Runs the Windows tests with a Windows Python under Wine. Arguments, if any, replace pytest's.
#
# Needs x86-64 Linux, pip and micromamba. On Debian or Ubuntu, as root, it installs Wine itself.
# The Windows Python and Wine's drive are kept in $NBGPU_WINE_DIR (default: ~/.cache/nbgpu-wine).
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

home=${NBGPU_WINE_DIR:-${XDG_CACHE_HOME:-$HOME/.cache}/nbgpu-wine}
version=3.11
# NumPy 2 calls functions that Wine 8's C library lacks. pip reads markers for the machine that it runs on,
# so what only Windows needs (colorama) is named here.
packages=(cloudpickle colorama ipykernel "numpy<2" nvidia-ml-py psutil pytest pytest-timeout threadpoolctl xxhash)

debian_program wine wine wine64

if [ "$(cat "$home/installed" 2>/dev/null)" != "$version ${packages[*]}" ]; then
    mkdir -p "$home"
    conda_environment "$home/python" --platform win-64 "python=$version"
    rm -rf "$home/python/lib" # pip, laid out for Linux; to Wine it would hide Lib
    "${PYTHON:-python3}" -m pip install -q --target "$home/python/Lib/site-packages" \
        --platform win_amd64 --python-version "$version" --only-binary=:all: "${packages[@]}"
    echo "$version ${packages[*]}" >"$home/installed"
fi

export WINEPREFIX=$home/prefix WINEDEBUG=-all WINEDLLOVERRIDES="mscoree=;mshtml=;winedbg.exe="
unset DISPLAY PYTHONHOME PYTHONPATH
trap 'wineserver -k || true' EXIT # only this prefix's
if [ ! -e "$WINEPREFIX/ready" ]; then
    wine winecfg -v win10 >/dev/null 2>&1
    touch "$WINEPREFIX/ready"
fi

if [ $# = 0 ]; then
    set -- -q tests/stories/test_windows.py tests/backends/local/{windows,test_{local,lifetime,kernel}.py} \
        tests/checkpoint/test_folder.py
fi
# This Python has no pytest-xdist, so these replace the options of pyproject.toml.
options=(-o "addopts=--strict-markers --import-mode=importlib --durations=5" -p no:cacheprovider)
# Python under Wine cannot take a file or a socket as a standard stream, so all three are pipes.
true | wine "$home/python/python.exe" -m pytest "${options[@]}" "$@" 2>&1 | cat
