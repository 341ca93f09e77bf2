"""Runs one cell body in the workers and in a plain loop."""

import textwrap


def mapped(notebook, body, over="j in range(3)"):
    """The values of a `%%gpu_map` cell that has nothing to warn of."""
    cell = notebook.run(f"%%gpu_map -o mapped {over}\n{textwrap.dedent(body).strip()}")
    assert "Warning" not in cell.stderr, cell.stderr
    return notebook.value("list(mapped)")


def looped(notebook, body, over="j in range(3)"):
    """The same from a `for` loop. The body's last line is its value."""
    *steps, last = textwrap.dedent(body).strip().splitlines()
    inside = textwrap.indent("\n".join([*steps, f"looped.append(({last}))"]), "    ")
    notebook.run(f"looped = []\nfor {over}:\n{inside}")
    return notebook.value("looped")


def check_like_the_loop(notebook, setup, body, over="j in range(3)"):
    notebook.run(textwrap.dedent(setup))
    assert mapped(notebook, body, over) == looped(notebook, body, over)


def check_a_setting_arrives(notebook, read, change, undo, usual):
    """Every item finds the notebook's `change`, though each item undoes it. The notebook ends as `usual`."""
    notebook.run(change)
    try:
        changed = notebook.value(read)
        assert mapped(notebook, f"seen = {read}\n{undo}\nseen", "j in range(6)") == [changed] * 6
    finally:
        notebook.run(undo)
    assert changed != usual
