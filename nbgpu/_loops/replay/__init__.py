"""The notebook's half of a whole loop: sends the passes to the workers, and replays their bookkeeping.

    scores = []
    for fold in range(3):
        score = evaluate(model, fold)   # work, which a worker does
        scores.append(score)            # bookkeeping, which the notebook does, pass after pass

1. `running.py` runs the cell. At each outermost loop it has the body divided (`variable_kinds.py` describes
   the variables for that), and `grid.py` joins directly nested loops into one run of passes.
2. `mapped_loop.py` begins a round, which `driver.py` runs. `reading.py` reads the passes ahead, and
   `window.py` feeds them to the workers: here, `fold` = 0, 1, 2.
3. A worker sends back a `Record` of each pass: here, that the `append` was reached, and with which `score`.
   Records come in any order, and wait in the window for their turn.
4. `checks.py` confirms that the pass has computed what the plain loop would have. `replay.py` has the record
   opened (`opening.py`) and its patches applied (`patching.py`), and runs `scores.append(score)`.

A check that fails ends the round with a `Conflict`, and `mapped_loop.py` remedies that. Beside the worker's
own verdict in the record, these are checked:

    assignments.py      what earlier passes have assigned
    work_variables.py   the variables that the work reads
    shadow.py           the input, with `reading.py`
    exposure.py         the objects that both work and bookkeeping touch; `undo.py` takes the latter back
    pass_streams.py     the random streams that a pass has seeded
    round_files.py      files; `shared_files.py` those of passes on other machines

What a pass has done beside changing variables takes effect in its turn too:

    output.py           its prints, displays and log records, which `held_output.py` keeps until then.
                        `stored_output.py` saves those in a checkpoint. `repeats.py` hides what a discarded
                        run of it has shown.
    loop_files.py       its files, as `_loops.files` tells. `file_turn.py` is one pass's turn, with
                        `step_files.py` and `open_files.py` for the files of its bookkeeping.
    log_handlers.py     the handlers that it has left on loggers
    bars.py             the bars around the items

In a loop over a data loader, `batches.py` has the workers read the data set. `epochs.py` puts placeholders
into the input for that, and `data_sets.py` estimates whether it pays.

For `--resume`, `history.py` finds the earlier run, `resuming.py` ties the cell's loops to it, and
`progress.py` decides what is left of each, by `fingerprints.py` and `outlets.py`. It keeps records within
`allowance.py`, and `saving.py` stores them for `--checkpoint`. `tape.py` has the items that the input no
longer gives, and `rewinding.py` the earlier values of variables. `leftovers.py` has what is known of output
and files: `appended_rows.py` keeps rows from being added twice, `left_files.py` brings back what the cell has
wiped out, and both store their `notes.py`.

`remarks.py` has the other lines under the cell, and `explanation.py` is `--explain`.
"""
