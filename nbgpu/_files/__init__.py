"""Sees what an item does to files, before it happens, and can take it back.

    torch.save(net.state_dict(), "best.pt")

1. `accesses` tells the running item's `Observer`: here, that `best.pt` is about to be overwritten.
   `uses` knows what Python's own functions do, and `in_c` those that libraries have in C.
2. `library_files` tells the user's files from those that libraries share on purpose, such as caches.
3. In a map, the observer is `turns`. By `holds` it has the item wait while another that has written `best.pt`
   is running.
4. In a whole loop, it is one of `_loops.files`. That notes the change in a `journal`, and has `undo` set the
   old `best.pt` aside, in case the pass is discarded. If the notebook is killed, `recovery` puts it back.
"""
