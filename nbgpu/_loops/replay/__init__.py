"""The notebook's half of a whole loop: sends the passes to the workers, and replays their bookkeeping.

    scores = []
    for fold in range(3):
        score = evaluate(model, fold)   # work, which a worker does
        scores.append(score)            # bookkeeping, which the notebook does, pass after pass

1. `running.py` runs the cell. At each outermost loop it has the body divided (`variable_kinds.py` describes
   the variables for that), and `grid.py` joins directly nested loops into one run of passes.
2. `reading.py` reads the passes ahead, and `window.py` feeds them to the workers: here, `fold` = 0, 1, 2.
3. A worker sends back a `Record` of each pass: here, that the `append` was reached, and with which `score`.
   Records come in any order, and wait in the window for their turn.
4. `driver.py` checks that the pass has computed what the plain loop would have, and `replay.py` then runs
   `scores.append(score)` in the notebook.

A check that fails ends the loop with a refusal. Beside the worker's own verdict in the record, these check:
the variables that the work reads (a `Guard`), the item (`reading.py`, `shadow.py`), the objects that both
work and bookkeeping touch (`exposure.py`), and files (`shared_files.py`).

`progress.py` remembers a run for `--resume`, and `saving.py` stores its records for `--checkpoint`.
`explanation.py` is `--explain`.
"""
