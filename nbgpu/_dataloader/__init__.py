"""`nbgpu.DataLoader` and its parts. They import torch, and know nothing of nbgpu's workers."""
