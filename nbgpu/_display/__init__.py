"""Shows calls and their results. It is given text and plain snapshots (`views.py`), and knows no pool.

Each call has a `Reporter` (`reporter.py`). Any thread may give it output, which only gathers; the thread that
shows the call then calls `refresh`, again and again:

    reporter = Reporter(progress)                 # `progress()` gives a `Progress`
    reporter.text(0, 7, "stdout", "loss 0.3\\n")   # from worker 0, in item 7
    reporter.refresh()                            # shows "[item 7] loss 0.3"
    reporter.close("done")

Output takes this path:

1. `inbox.py` labels it with its item, and drops the middle of a flood. `lines.py` cuts text into lines, and
   tells those from progress bars that are still being drawn.
2. A `Screen` (`screens.py`) shows it: `terminal.py` for a script, or `cell.py` for a notebook, which sends
   through `iopub.py` and gathers many displays in a `gallery.py`.

Log records go to the notebook's handlers instead, by `log_records.py`. A whole loop shows its passes' output
itself, and takes only the panel from here.

The *panel* shows a call's progress, and in the end its summary. `live_panel.py` decides when and where it is
drawn, and `panel.py` lays it out. Its parts are drawn from the snapshots, as HTML and as text:

- the table of items: `results_table.py`, with `columns.py` and `thumbnails.py`
- the curves of metrics: `curves.py`, with `downsampling.py` and `chart.py`
- what each worker did when: `timeline.py`

`pool_status.py` is the table of a pool's workers. `formatting.py` and `brief.py` serve them all.

A new part of the panel needs a field of `Progress`, and a line in `panel.running` or `panel.summary`.
"""
