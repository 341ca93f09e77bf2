"""Gives an actor's workers the GPU, the cores and the address that Ray has given the actor."""

import os
import socket

import psutil
import ray

from nbgpu._engine.site import LocalSite
from nbgpu._ray.protocol import Configure
from nbgpu._workers.gpus import Gpu, visible_gpus


def open_site(settings: Configure) -> LocalSite:
    address = ray.util.get_node_ip_address()
    os.environ.update(NBGPU_NODE_ADDRESS=address, PYTHONHASHSEED=settings.hash_seed)
    if interface := _interface_of(address):  # gloo would use the host's name, which often means loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.pop("OMP_NUM_THREADS", None)  # Ray's, which is 1 for an actor that holds only a GPU
    gpu = None if settings.gpu is None else _own_gpu(settings.gpu)
    node = ray.get_runtime_context().get_node_id()
    resources = next(each["Resources"] for each in ray.nodes() if each["NodeID"] == node)
    neighbours = round(resources.get("GPU" if gpu else "CPU", 1) / settings.share)
    return LocalSite([gpu], [], settings.variables, sharing_cores=neighbours)


def _own_gpu(index: int) -> Gpu:
    mask = os.environ["CUDA_VISIBLE_DEVICES"] = str(ray.get_gpu_ids()[0])
    for gpu in visible_gpus():
        return Gpu(index, gpu.uuid, gpu.name, gpu.memory)
    return Gpu(index, mask, "", 0)  # only declared to Ray, or not NVIDIA's


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(each.family == socket.AF_INET and each.address == address for each in entries):
            return name
    return None
