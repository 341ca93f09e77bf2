"""What a bug report should say of the driver, the GPUs and torch's build."""

import os

import pynvml

from nbgpu._devices.cuda.inventory import MASK, Gpu

REPORTED_VARIABLES = (
    MASK,
    "CUDA_DEVICE_ORDER",
    "CUDA_LAUNCH_BLOCKING",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_LEVEL",
    "NCCL_SHM_DISABLE",
    "NCCL_IB_DISABLE",
    "NCCL_CUMEM_ENABLE",
)


def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        return os.fsdecode(pynvml.nvmlSystemGetDriverVersion())
    except (pynvml.NVMLError, OSError):
        return None


def is_exclusive(gpu: Gpu) -> bool:
    """Whether NVML says that only one process at a time can use it."""
    try:
        pynvml.nvmlInit()
        mode = pynvml.nvmlDeviceGetComputeMode(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid.encode()))
    except (pynvml.NVMLError, OSError):
        return False
    return bool(mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)


def torch_build() -> str:
    import torch

    if hip := getattr(torch.version, "hip", None):
        return f"torch is built for ROCm {hip}"
    return f"torch is built for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'the CPU only'}"
