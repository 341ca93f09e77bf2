"""Lets passes use files side by side, and each find them as in the plain loop.

    for k in range(5):
        torch.save(train(k), f"fold{k}.pt")     # no other pass comes to this file
        torch.save(train(k), "best.pt")         # every pass does
        print(k, file=open("log", "a"))

A pass writes in place, so that any library can read its files back. It is the `claimant` of each:

1. Before it changes a file, it *claims* it in the loop's journal, from which every process builds the same
   table of `claims`. Then it sets the old file aside. So each `fold{k}.pt` is written at once.
2. A pass that comes to a file which another has claimed waits for its *turn*, which is when all passes before
   it are done. If the other is a later one, the notebook stops that and undoes it. So it goes with `best.pt`.
3. It only notes what it reads. If an earlier pass changes that file afterwards, this one is *stale*, and runs
   again.
4. What it appends to `log` ahead of its turn goes into its record, by `appending`, and the notebook writes
   it.

`stand_ins` has the functions that take the place of `open`, `os.stat` and the like meanwhile. A worker's half
is `record.pass_files`. The notebook's is `replay.loop_files`, and the bookkeeping is a claimant there too.
That says in the journal what it is about to read, and later passes leave it alone until the turn has passed.
"""
