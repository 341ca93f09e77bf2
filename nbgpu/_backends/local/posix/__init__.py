"""Local workers on Linux and macOS.

    notebook (spawner) -> guard -> template -> workers (child)

The guard only waits for the notebook to go, and then kills everything. The template starts workers and
reports their exits. They are two processes because the template can be stuck in an import for long.
"""
