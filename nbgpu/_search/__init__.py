"""`nbgpu.optimize`: an Optuna search whose trials run in the workers, while its study stays in the notebook.

A search is a growing call whose items are bare indices. This is one trial:

    worker (`remote_trial.py`)                       notebook (`driver.py`)
    begins item 3: BeginTrial(3)               -->   study.ask()
    trial.suggest_float(...): UseStudy(3, ...) -->   calls that method of the real trial (`study.py`)
                                               <--   its value, or its exception
    returns the objective's value              -->   study.tell(...), and then the callbacks

`questions.py` has those two messages. `runner.py` is how a worker starts an item as a trial. These two files
can be imported without Optuna, and the others cannot.
"""
