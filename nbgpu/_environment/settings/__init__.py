"""Carries the libraries' settings, and the loggers' levels, from the notebook to the workers.

    notebook   notebook_settings.capture()   asks the `Adapter` of each imported library, and pickles
    worker     WorkerSettings.enter()        has the same adapter set what differs, once the library is
                                             imported there; `restore` does so again after each item

So a worker never imports a library only for its settings. `notebook_logging.py` and `worker_logging.py` do
the same for loggers, and send a worker's records to the notebook's handlers.

To carry the settings of another library, subclass `Adapter` (adapter.py) in its file in `_libraries`.
"""
