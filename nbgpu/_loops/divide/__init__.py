"""Divides a `for` loop into work, which runs in the workers, and bookkeeping, which stays in the notebook.

It is pure: it reads the loop's text, and asks a `Describe` what kind of value each name holds.

    for x in xs:
        y = model(x)
        scores[x] = y.mean()

1. `cell` compiles the cell so that each outermost loop asks, as it begins, whether to be mapped.
2. `tidying` rewrites the body into an equal one that is easier to divide, and `survey` finds what it reads,
   binds and writes, with the help of `syntax`. Here it writes to the notebook's `scores`.
3. `roles` keeps such names in the notebook, and makes a step of each statement that touches one: here the
   last line. `peeks` finds where the work may still read its own copy of a kept name.
   `counters` finds the chains that can run ahead, `collectors` the writes that can stay work, and `figures`
   the side on which the loop draws.
4. `operands` takes out of each step what a worker can compute. That is `y.mean()`, which leaves
   `scores[x] = OPERANDS[0]`.
5. `division` runs steps 2 to 4. It raises a `Conflict` if passes depend on each other, as when
   `chains` finds that one pass's work needs what the pass before has written.
6. `program` compiles both halves. The workers get the body with `PASS.record(0, [y.mean()])` in the step's
   place, and a `LoopPlan`. The notebook gets the code of each step, for `_loops.replay` to run in order.

`catching` adds to the plan what a handler around the loop may need. `reading` rewrites a loop over a data
loader before step 2, so that reading each batch is work.
"""
