"""Runs the passes of a plain `for` loop side by side, and leaves the notebook as the plain loop would.

    %%gpu_map
    total = 0
    for x in xs:
        y = model(x)        # work: it needs nothing of earlier passes
        total += y.sum()    # bookkeeping: it does

1. `divide` reads the loop's text, in the notebook. Each statement of bookkeeping becomes a step, which here
   is `total += OPERANDS[0]`. The workers get a `plan`, and the body with `PASS.record(0, [y.sum()])` in the
   statement's place.
2. `record` runs one pass in a worker, as an item of an ordinary call that has the `runner`. Each step that
   the pass reaches adds an event with its operands, in `event_pickles`. An audit finds what else the pass has
   changed. The item's value is all of that, as `records` has it.
3. `replay` takes the records in the loop's order, in the notebook. It confirms that the pass did not depend
   on an earlier one, and runs the step of each event.

Output and files follow the same order. `files` has what both sides know of the latter.

The text only suggests a division. What decides is what the passes are seen to do, and what is not known to
be harmless counts as a dependence. Any of the three stages may raise one of the `conflicts`. The passes that
ran ahead are then discarded, and `replay.mapped_loop` tries the workers again or runs the loop plainly.

A new form of loop goes where its knowledge belongs:

- Another syntax for the loop itself, such as a comprehension: `divide.cell`, which finds a cell's loops. All
  that follows takes an `ast.For`, so rewrite it to one there, before the loops are listed and with its line
  numbers. The help in `_magics.magics` and the hint in `_magics.loop_cell` name the forms that there are.
- Another statement or pattern of variables in its body: `divide`, where `tidying` rewrites it to a known
  form, or `roles` decides where it runs. If it needs a new kind of event, `program` emits a call of
  `record.running_pass`, and `replay.replay` acts on it.
- Another kind of input, or of nested loops: `replay.reading` and `replay.grid`.
- A change that a pass may make to a library's model: a contract beside `record.networks`, which
  `record.audit` follows, and a patch that `replay.patching` applies.
"""
