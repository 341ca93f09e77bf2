import importlib.util
import os

import pytest

from tests.kernel import Notebook, wait_until

# scripts/test-ray.sh runs these where Ray can reach no other host.
collect_ignore_glob = [] if os.environ.get("NBGPU_TEST_OFFLINE") else ["*"]


@pytest.fixture(scope="session")
def cluster():
    """Two nodes of 8 CPUs: "head" with 1 GPU, and "second" with 2, which spawns its workers."""
    from tests.backends.ray import cluster

    client_port = 10001 if importlib.util.find_spec("grpc") else None
    started = cluster.start(name="head", num_gpus=1, ray_client_server_port=client_port)
    cluster.add_node(started, name="second", num_gpus=2, env_vars={"NBGPU_START": "spawn"})
    started.connect()
    yield started
    cluster.stop(started)


@pytest.fixture(scope="session")
def free(cluster):
    """`free("GPU")` is how many the cluster has to give."""
    import ray

    return lambda resource: ray.available_resources().get(resource, 0)


@pytest.fixture
def add_node(cluster, free):
    """Adds a node with one GPU, for this test only."""
    from tests.backends.ray.cluster import add_node

    nodes = []

    def add(name, **variables):
        before = free("GPU")
        variables = {"NBGPU_START": "spawn", **variables}
        nodes.append(add_node(cluster, name=name, num_gpus=1, num_cpus=0, env_vars=variables))
        wait_until(lambda: free("GPU") > before)
        return nodes[-1]

    yield add
    for node in set(nodes) & cluster.worker_nodes:
        cluster.remove_node(node)


@pytest.fixture(scope="module")
def shared_kernel(cluster, free, tmp_path_factory):
    kernel = Notebook(tmp_path_factory.mktemp("notebook"))
    yield kernel
    kernel.close()
    wait_until(lambda: free("GPU") == 3)


@pytest.fixture(scope="session")
def pool_options():
    return "--ray auto"


@pytest.fixture
def bare_notebook(shared_kernel, free, tmp_path):
    """A kernel without a pool, beside an idle cluster."""
    wait_until(lambda: free("GPU") == 3)
    shared_kernel.run(f"%reset -f\nimport os, sys, time, nbgpu, ray\nos.chdir({str(tmp_path)!r})")
    yield shared_kernel
    shared_kernel.interrupt()
    shared_kernel.attempt("")  # in case the interrupt comes late
    shared_kernel.run("%gpu_pool stop\nray.shutdown()")
