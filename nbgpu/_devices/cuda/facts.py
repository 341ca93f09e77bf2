"""What a bug report should say of the variables, the driver and torch's build."""

import os

import pynvml

from nbgpu._devices.cuda.inventory import MASK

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


def torch_build() -> str:
    import torch

    if hip := getattr(torch.version, "hip", None):
        return f"torch is built for ROCm {hip}"
    return f"torch is built for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'the CPU only'}"
