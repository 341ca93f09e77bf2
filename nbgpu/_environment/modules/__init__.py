"""Makes the user's own modules look in a worker as they do in the notebook.

A worker imports them itself, so it lacks two things: the version of each file that the notebook runs, and
whatever has happened to their variables since. Say a cell has run `config.RATE = 0.1` and
`config.PATHS["out"] = "b"`, and the call uses `config.train`.

In the notebook:

    user_modules     finds the modules that are not installed ones, with their source and their reloads
    history          has read that cell, and knows that the two were assigned
    module_state     follows the code of `train` into `config`, and gives a `Binding` for what it may use
    module_objects   decides how each object travels: the small dict `PATHS` is filled in place, and a
                     large table is copied

In the worker:

    reloading        imports or reloads `config` from the notebook's source, and warns of what still differs
    in_place         gives its own `PATHS` the notebook's contents, as the pickle is opened
    attributes       sets `RATE`, undoes what an item assigns, and puts its own values back after the call

A whole loop is the exact case. Nothing is spared as a cache, `attributes` shows the audit every variable
before and after a pass, and a changed variable that cannot be sent is an error, where other calls warn.

`places` has the addresses by which both sides name a variable.
"""
