"""A reporter in a real kernel, fed by hand."""

import json

import pytest


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run("from nbgpu._display.reporter import Reporter")
    return shared_kernel


def test_output_stays_under_its_cell_while_another_runs(kernel):
    first = kernel.run("reporter = Reporter(None)")
    second = kernel.run("""
import threading
reporter.text(0, 0, "stdout", "late\\n")
reporter.rich(0, 0, "display_data", {"data": {"text/plain": "picture"}})
print("mine")
thread = threading.Thread(target=reporter.refresh)
thread.start()
thread.join()
reporter.notice("the end")
reporter.close("done")
""")
    assert (first.stdout, first.stderr) == ("[item 0] late\n[item 0]\nnbgpu: the end\n", "")
    assert first.displays == [{"text/plain": "picture"}]
    assert (second.text, second.displays) == ("mine\n", [])


def test_the_cells_own_prints_keep_their_place(kernel):
    cell = kernel.run("""
reporter = Reporter(None)
for i in range(2):
    print("mine", i)
    reporter.text(0, i, "stdout", "theirs\\n")
    reporter.refresh()
""")
    assert cell.stdout == "mine 0\n[item 0] theirs\nmine 1\n[item 1] theirs\n"


def test_many_floods_together_stay_under_the_servers_limits(kernel):
    cell = kernel.run("""
for _ in range(3):
    reporter = Reporter(None)
    reporter.text(0, 0, "stdout", ("\\x01" * 1000 + "\\n") * 1000)
    reporter.close("done")
""")
    sent = [(m["header"]["date"].timestamp(), len(json.dumps(m["content"]))) for m in cell.messages]
    assert sum(size for _, size in sent) > 3_000_000
    for start, _ in sent:
        assert sum(size for at, size in sent if start <= at <= start + 3) < 3_000_000


def test_capture_and_redirection_get_the_output(kernel):
    cell = kernel.run("""%%capture captured
reporter = Reporter(None)
reporter.text(0, 0, "stdout", "caught\\n")
reporter.rich(0, 0, "display_data", {"data": {"text/plain": "picture"}})
reporter.close("done")
""")
    assert (cell.text, cell.displays) == ("", [])
    assert kernel.value("captured.stdout, [output.data for output in captured.outputs]") == (
        "[item 0] caught\n",
        [{"text/plain": "picture"}],
    )
    cell = kernel.run("""
import contextlib, io
with contextlib.redirect_stdout(io.StringIO()) as file:
    reporter = Reporter(None)
    reporter.text(0, 0, "stdout", "caught\\n")
    reporter.close("done")
""")
    assert (cell.text, kernel.value("file.getvalue()")) == ("", "[item 0] caught\n")
