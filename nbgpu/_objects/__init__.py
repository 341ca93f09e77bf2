"""Reads the state of arbitrary objects, and tells whether it has changed and where.

Every item must find the notebook's variables as they were sent. Unpickling a model for each item would cost
more than most items, so a worker reuses its copy for as long as it can show that no item has touched it:

    net = <unpickled>               # `_transfer` has brought it; `_worker.copies` has opened it
    watch = Watch([net])            # one walk lists its modules, dicts and tensors
    watch.count_holders()
    <an item runs>
    if watch.has_changed() or watch.is_held(thorough=True):
        net = <unpickled anew>

There the watch leaves the arrays' memory to quicker checks. `_worker.groups` has the page table tell of
writes to a private mapping, and compares other host memory with `contents`. `_worker.gpu_blocks` has a
checksum tell of writes on a GPU.

There are two ways to compare, because there are two questions:

- A `Watch` tells only whether anything has changed. It runs before every item, so it reads all objects of a
  kind in one pass that stays in C, and keeps no track of which is which.
- A `Ledger` tells which object has changed, in which attribute, and how it is reached: `net.head.weight`. It
  visits the objects one by one in Python, and is some thirty times slower. A whole loop needs that, to name a
  change in a conflict or to repeat it in the notebook. It checks its copy with a watch first.

`kinds` sorts classes by how their state can be read, and `_libraries` fills its table and those of `traits`.
`parts` reads what one object holds, and `patches` gives that to its twin in another process. `contents`
compares memory and pickles, `references` counts who holds each object, `leniency` has a watch overlook the
caches of libraries, and `blame` finds the part that cannot be pickled. All go through a graph of objects with
the one `Walk` of `_util`.
"""
