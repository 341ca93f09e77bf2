#!/usr/bin/env bash
# Runs a command that starts Ray so that it can reach nothing outside this machine:
#
#     scripts/offline.sh python benchmarks/ray_peer.py
#
# By itself Ray probes a public address and asks for cloud metadata, even with its usage statistics off.
# So the command gets a network with only loopback, and a scratch home. Needs Linux, unshare and ip.
set -euo pipefail

if [ $# = 0 ]; then
    echo "Usage: $0 COMMAND [ARGUMENT]..." >&2
    exit 2
fi

scratch=$(mktemp -d /tmp/ray.XXXXXX) # short, as Ray's sockets go in it
trap 'rm -rf "$scratch"' EXIT
touch "$scratch/ray_bootstrap_config.yaml"

# With process ids of its own, `ray.init("auto")` finds no other cluster, and no process is left behind.
namespaces=(--net --pid --fork --kill-child --mount-proc)
[ "$(id -u)" = 0 ] || namespaces+=(--map-root-user)

env -u RAY_ADDRESS HOME="$scratch" RAY_TMPDIR="$scratch" PATH="$PATH:/usr/sbin:/sbin" \
    RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 NBGPU_TEST_OFFLINE=1 \
    unshare "${namespaces[@]}" bash -c 'ip link set lo up && "$@"; exit' offline "$@"
