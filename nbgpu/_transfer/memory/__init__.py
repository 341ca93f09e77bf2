"""Carries the memory of arrays and tensors, which their pickle leaves out.

    sender     View --regions.py--> Region --routing.py--> Block --+
                                                                   | in a Payload (payload.py)
    receiver   array or tensor <--a reducer-- Memory <--buffers.py-+

A `View` is one array as the sender has it. Views that overlap, as `X` and `X[0]` do, form one `Region`, so
that they still overlap on arrival. A `Block` is a region on its way, in one of three forms:

    bytes       for small data, and wherever the other two are not to be had
    a segment   shared memory that `segments.py` writes once for all workers, and reuses while the content
                is the same. A worker maps it copy-on-write, and `mapping_cache.py` keeps such mappings.
    an export   a CUDA IPC handle, by which a process on the same GPU reads the sender's memory in place

A `Route` says which of these the receivers can take, and a `GpuMap` (gpu_map.py) on which of the receiver's
GPUs a block lands. `chunks.py` saves memory while payloads wait in the notebook, and `room.py` refuses a copy
that would not fit.
"""
