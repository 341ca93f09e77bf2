"""Turns what the user asks for into a call on a pool, waits for it, and collects its values.

Every call goes the same way. For `nbgpu.map(f, [a, b])`:

1. `mapping.py` reads the input (`inputs.py`), makes a `ResultList` with a slot for each item (`results.py`),
   and describes the call in a `Request` (`call.py`).
2. `prepare.py` has `_capture` copy what the request needs from the notebook. The call's sink (`sinks.py`)
   chooses the items that are to run: `resume.py` spares those that have a value already.
3. `CallHandle.run` submits the call to the engine of a `WorkerPool`, and shows its output while it waits. For
   a call that nobody waits for, `background.py` does that.
4. The engine gives each value to the sink, which puts it into its slot. `rows.py` makes a table of the slots.

A call may also begin without its items, and get them while it runs. Then its sink is a `Feed` (`feed.py`),
and a consumer in the caller's thread adds the items and takes the outcomes. `live_map.py` is the consumer for
a map over a generator, and `streaming.py` that for `imap`. A feature that needs such a call brings its own.

`sources.py` finds what reading an input uses up, so that a resumed call can go on without it.
`broadcast.py` has the calls that run once in each worker, and `nested.py` the map that an item makes itself.
A new option of a call goes in `options.py`, and one of a pool in `pool_options.py`.
"""
