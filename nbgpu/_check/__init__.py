"""The self-check behind `%gpu_pool check` and `python -m nbgpu`.

`runner` starts a child process and watches it. That runs `steps`, as a notebook with a pool of its own,
whose workers run `tasks`. `report` words the outcome.
"""
