"""Runs one pass of a whole loop in a worker, and gives its `Record`.

    for lr in rates:
        net.load_state_dict(start)
        scores[lr] = train(net, lr)

1. When the worker opens its copy of `net`, `passes` has a ledger note every object in it: the `Originals`.
2. `passes` runs the body. In place of the last line, that calls `running_pass` with the operands, and the
   `recorder` adds an event.
3. Meanwhile the `audit` follows the contracts, which are the changes that do not tie a pass to the one
   before: `networks` for torch, `estimators` for scikit-learn, and `generators` for random numbers. Here
   `first_use` shows that the weights were loaded before they were used. So the pass may train them, and the
   notebook gets them as a patch.
4. At the end the audit asks the ledger for all other changes. `verdicts` lets a vouched cache pass.
   `overwrites` brings assignments home, and has `tracing` note what later passes read of those objects. Any
   other change makes the record a refusal.

`pass_files` observes what the body does to files, and `log_handlers` to loggers. `seeding` notices a pass
that seeds a global random generator, whose state then goes with the events.
"""

from nbgpu._objects.kinds import MACHINERY

# The user's code may get hold of a method or a function that these have wrapped.
MACHINERY.extend([__name__, "nbgpu._loops.files"])
