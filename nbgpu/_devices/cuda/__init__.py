"""NVIDIA's GPUs, through NVML, the CUDA driver and `torch.cuda`."""
