"""Notebook loops on one GPU, plainly and under nbgpu's defaults. See `python -m benchmarks.speedups --help`.

    cases.py --> in_kernel.py --+--> records in speedups.json --> page.py --> the first section of the page
             +-> by_joblib.py --+

A `Case` is the text of a few cells. `in_kernel.py` runs them in a Jupyter kernel (kernel.py), while
`memory.py` watches the peaks. `by_joblib.py` runs the same text in joblib's workers. Both give a record for
each figure, such as

    {"row": "folds", "cores": 2, "key": "again", "length": 30, "seconds": ..., "plain": ..., "workers": ...}

with `"error"` in it if the cell failed or its values are not the plain loop's (values.py).
"""
