"""What it takes for several processes to use one GPU."""

from nbgpu._util.errors import type_and_text

NO_PREALLOCATION = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
"""The variables without which JAX and TensorFlow take most of a GPU's memory as they start."""

EXCLUSIVE_MODE = (
    "Most often the GPU is in exclusive-process mode, in which only one process can use it; "
    "`nvidia-smi -q -d COMPUTE` shows that. Then run one worker on each GPU, and keep the notebook off "
    "them: leave its data on the host, and add --to cpu. Or ask for the default compute mode, or for MPS."
)

_TAKEN = ("busy or unavailable", "CUDA_ERROR_DEVICE_UNAVAILABLE", "cudaErrorDevicesUnavailable")


def is_gpu_taken(error: BaseException) -> bool:
    """Whether CUDA has refused a context, as it does while another process holds an exclusive GPU."""
    text = type_and_text(error)
    return any(sign in text for sign in _TAKEN)
