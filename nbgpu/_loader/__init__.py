"""The parts of `nbgpu.DataLoader`. They import torch, and know nothing of nbgpu's workers."""
