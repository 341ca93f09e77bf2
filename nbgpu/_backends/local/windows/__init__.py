"""Local workers on Windows.

    notebook (spawner) -> workers (child), each in a job object of its own
                       -> janitor

Windows ends a job when the notebook's handle to it goes. The janitor then removes the workers' folder.
"""
