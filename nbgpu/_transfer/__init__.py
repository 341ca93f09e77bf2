"""Carries objects between the notebook and a worker, in both directions.

An object travels in two parts. `pickling` writes its structure as a pickle, and leaves out the memory of its
arrays and tensors. `memory` takes that the quickest way there is. Together they are a `Payload`.

This is how `model = nn.Linear(4096, 4096).cuda()` reaches a worker:

1. `_capture` finds that the cell reads `model`, and gives it to a `Serializer` (pickling/serializer.py).
2. The serializer asks the table of reducers (pickling/pickler.py) about each object that it meets. That of
   a tensor (`_libraries/torch/tensors.py`) writes only a number, and notes a `View`: an address, a shape
   and strides. The pickle and its views are a `Draft`. No weight has been copied yet.
3. `make_payloads` (memory/routing.py) joins the views that overlap into regions, and makes a `Block` of
   each: a CUDA IPC handle for a worker on the same GPU, a place in shared memory for other large data, or
   plain bytes.
4. The payload goes into the call's `Plan`, which `_backends` sends to each worker once.
5. There a `Deserializer` (pickling/deserializer.py) unpickles it. Each tensor asks for the memory of its
   view, and a `BufferCache` (memory/buffers.py) gives the block memory in this process: a clone on the GPU,
   or a copy-on-write mapping on the host.
6. The worker now has a copy of its own. Before each further item, a `Watch` of `_objects` checks its objects,
   and `_worker/gpu_blocks.py` the content of its weights. If the last item has changed or stored any of
   it, the blocks that were written get their content back, and that variable is unpickled again. Where a
   check does not pay, it is unpickled for every item. What `--share` names is not checked between items.

A result takes the same steps back, and `result_placement.py` decides on which device it lands.
This folder knows nothing of calls or of scheduling, and of libraries only NumPy and torch.
"""
