"""`%gpu_debug`, and prompts that nobody can answer."""

import re

from tests.kernel import PATIENCE


def debug(notebook, line, *commands):
    cell = notebook.start(line, stdin=True)
    for command in commands:
        assert notebook.client.get_stdin_msg(timeout=PATIENCE)["content"]["prompt"] == "ipdb> "
        notebook.client.input(command)
    return notebook.finish(cell)


def test_the_debugger_opens_where_the_item_raised_with_its_locals(notebook):
    notebook.run("def share(total, people):\n    left = total - 1\n    return left / people")
    notebook.run("%%gpu_map n in [2, 0] -o r --keep-going\nshare(43, n)")
    cell = debug(notebook, "%gpu_debug", "p left * 1000", "up", "p ('n is', n)", "p nbgpu.worker", "quit")
    assert cell.error is None
    shown = re.sub(r"\x1b\[[0-9;]*m", "", cell.stdout)
    assert [text in shown for text in ("42000", "('n is', 0)", "left / people")] == [True] * 3
    assert notebook.value("r.completed, nbgpu.last() is r") == ({0: 21}, True)


def test_a_breakpoint_is_skipped_in_a_map_and_stops_the_debugger(notebook):
    cell = notebook.run("%%gpu_map n in [5, 6] -o r\ndouble = n * 2\nbreakpoint()\ndouble")
    assert (notebook.value("list(r)"), "%gpu_debug" in cell.text) == ([10, 12], True)
    cell = debug(notebook, "%gpu_debug 1", "p double * 1001", "continue")
    assert ("12012" in cell.stdout, "without an error" in cell.text) == (True, True)
    assert debug(notebook, "%gpu_debug 1", "quit").error is None


def test_an_interrupt_at_the_prompt_frees_the_worker(notebook):
    notebook.fail("%%gpu_map n in [0]\n1 / n")
    cell = notebook.start("%gpu_debug", stdin=True)
    notebook.client.get_stdin_msg(timeout=PATIENCE)
    notebook.interrupt()
    notebook.finish(cell)
    notebook.run("%%gpu_all -o r\n1")
    assert notebook.value("list(r)") == [1, 1]


def test_input_fails_and_never_waits(notebook):
    cell = notebook.fail("%%gpu_map n in [0]\ninput('name? ')")
    assert (cell.error, "Ask in the notebook" in cell.message) == ("EOFError", True)


def test_the_debugged_item_has_its_folder_and_its_last_attempt(notebook):
    body = "(nbgpu.item().dir / str(nbgpu.item().attempt)).touch()\n1 / 0"
    notebook.fail(f"%%gpu_map n in [0] --retries 1\n{body}")
    cell = debug(
        notebook,
        "%gpu_debug",
        "p nbgpu.item().attempt, sorted(__import__('os').listdir(nbgpu.item().dir))",
        "q",
    )
    assert "(1, ['0', '1'])" in cell.stdout
