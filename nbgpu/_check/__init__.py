"""The self-check behind `%gpu_pool check` and `python -m nbgpu`: does nbgpu work on this machine?

A broken driver can hang or crash whoever calls it, so three kinds of process take part:

    the user's      runner.py            starts the child, times each step, and prints by report.py
    a child         child.py, steps.py   acts as a notebook with a pool of its own
    its workers     tasks.py             compute, and check the values that they are sent

The child prints a line of JSON as each step begins and ends. From the two, the runner prints a line such as:

    ok      start the workers (3.1 s): 2 running; torch is built for CUDA 12.8

If a step hangs or kills the child, that step has failed, and a new child goes on with the next, unless the
others need it. The report is meant to be pasted in public, so errors, warnings and variables pass through
`redaction.py`.

To add a step, give `Machine` in `steps.py` a method, and have `Machine.steps` yield it with a `CheckStep`.
"""
