"""`nbgpu.DataLoader`: torch's loader, with the same batches, made to work well in a notebook.

It imports torch, and knows nothing of nbgpu's workers. At each epoch `loader.py` chooses one of three ways:

- A `TensorDataset`, or a `Subset` of one, becomes a `Table` (`gather.py`). A batch of rows 5, 2 and 9 is then
  `[X[[5, 2, 9]], y[[5, 2, 9]]]`, where torch would look up each row and stack them.
- Any other dataset that holds CUDA tensors is read in this process, since a forked one could not use them.
- All else is left to torch. Where its processes are not forks, and so lack the notebook's definitions,
  `by_value.py` sends those along.

The first two ways draw from the random generators just what torch would, and in the same order.

To give another kind of dataset the quick way, teach `Table.of` to find its tensors.
"""
