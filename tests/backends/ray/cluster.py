"""A real Ray cluster on this machine. As a script, it runs a command beside one of two nodes."""

import os
import subprocess
import sys
import warnings

import ray
from ray.cluster_utils import Cluster

MIB = 1 << 20
# Ray takes most of a minute to give up on a node, unless it is told otherwise.
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 5,
}


def start(**head):
    assert os.environ.get("NBGPU_TEST_OFFLINE"), "Ray would contact other hosts: use scripts/offline.sh"
    # gRPC's fork handlers often kill the server that Ray starts for a client (ray-project/ray issue 63202).
    os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
    cluster = Cluster()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # Ray leaves its client server's logs open
        add_node(cluster, include_dashboard=False, _system_config=QUICK_TO_NOTICE, **head)
    return cluster


def add_node(cluster, **options):
    """Its GPUs are only declared. Its workers can tell it by `$NODE`."""
    variables = {"NODE": options.pop("name"), **options.pop("env_vars", {})}
    options = {"num_cpus": 8, "object_store_memory": 1024 * MIB, **options, "env_vars": variables}
    try:
        return cluster.add_node(**options)
    except Exception as error:  # On a busy machine, a node may give up waiting for its own agent.
        if "timed out during startup" not in str(error):
            raise
        return cluster.add_node(**options)


def stop(cluster):
    ray.shutdown()
    cluster.shutdown()


def main():
    cluster = start(name="head")
    try:
        add_node(cluster, name="second")
        return subprocess.run(sys.argv[1:]).returncode
    finally:
        stop(cluster)


if __name__ == "__main__":
    sys.exit(main())
