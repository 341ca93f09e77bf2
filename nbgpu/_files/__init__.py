"""Sees what an item does to files, before it happens, and can take it back.

    torch.save(net.state_dict(), "best.pt")

1. `accesses` tells the running item's `Observer`: here, that `/work/best.pt` is about to be overwritten. It
   hears of that from Python's audit events, and for a library that opens files in C, from that library's
   file.
2. `library_files` tells the user's files from those that libraries share on purpose, such as caches.
3. In a map, the observer is `turns`. It has the item wait while another that has written `best.pt` is
   running.
4. In a whole loop, it is one of `_loops.files`. That notes the change in a `journal`, and has `undo` set the
   old `best.pt` aside, in case the pass is discarded. If the notebook is killed, `recovery` puts it back.
"""
