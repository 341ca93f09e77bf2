"""NVIDIA's GPUs, reached in three ways.

- NVML starts no CUDA, so it is how the notebook lists GPUs and their use: `inventory.py`, and `facts.py` for
  bug reports.
- The driver, through ctypes, works on bare addresses, whichever library owns them. `driver.py` loads it,
  `memory.py` copies and shares memory, and `checksum.py` notices changes in it. `ipc_trust.py` allows sharing
  only where `ipc_probe.py` has seen it work.
- torch serves for what is its own: devices and generators in `libraries.py`, its cache in `allocator.py`, and
  logged numbers in `readback.py`. Without NVIDIA's driver, as with ROCm, `through_torch.py` stands in for the
  other two ways.

`sharing.py` has what matters when several processes use one GPU.

For example, CUDA memory reaches a worker on the same GPU like this:

    with memory.on(0):                                     # in the notebook, if can_share(gpu)
        export = memory.export(0, address, {})
    with memory.on(0):                                     # in the worker
        opened = memory.Import(0, export.handle)
        memory.copy(own_address, opened.address + export.offset, size)
        memory.finish_copies()

A new operation on memory belongs in `memory.py`, with a namesake in `through_torch.py` if ROCm needs it.
"""
