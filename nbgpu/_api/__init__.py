"""The public functions and classes. Their docstrings are the users' help, and the work is done in `_calls`.

Each checks its arguments, and hands on. `nbgpu.map(f, items, background=True)` in `functions.py` has
`_calls.mapping` prepare a call that fills a `Results` (`results.py`), and returns a `Job` (`futures.py`) that
waits for it. A `Pool` (`pool.py`) does the same with workers of its own. To add an option, see
`_calls/options.py`.
"""
