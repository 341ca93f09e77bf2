"""Gives an item what surrounds the notebook's code, beside its variables.

A plain loop also sees the working folder, the environment's variables, the libraries' settings, the user's
modules as the notebook has changed them, and the random generators. Each has a half that reads it in the
notebook, and a half that applies it in a worker and undoes what an item does to it:

    what                            read by               applied by
    folder, variables, filters      context.py            surroundings.py
    libraries' settings, loggers    settings/             settings/
    the user's own modules          modules/              modules/
    patches in libraries            patches/              modules/
    random generators               seeds.py              seeds.py, generator_objects.py

So after `pd.set_option("display.max_rows", 5)`, `context.snapshot()` puts that option into the `Context` of
the next call's plan, `Surroundings.enter` sets it in each worker, and `Surroundings.restore` sets it again
after an item that has changed it. `to_notebook.py` is how the worker's halves send a warning back.
"""
