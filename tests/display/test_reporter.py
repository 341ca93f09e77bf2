"""A reporter outside a notebook, on a clock that the test moves."""

import io
import sys
import threading

import pyte
import pytest

from nbgpu._display import reporter as reporter_module
from nbgpu._display.reporter import Reporter
from nbgpu._display.views import Progress, Span, WorkerStatus


def progress():
    return Progress(2, 1, 0, 0, 2.0, [WorkerStatus(0, "busy", item=1)], [Span(0, 0, 1, 0, 1, False)])


@pytest.fixture
def later(monkeypatch):
    """`later(reporter, seconds)` refreshes it after that time."""
    now = 0.0
    monkeypatch.setattr(reporter_module, "monotonic", lambda: now)

    def refresh(reporter, seconds):
        nonlocal now
        now += seconds
        reporter.refresh()

    return refresh


class Terminal(io.TextIOBase):
    def __init__(self, monkeypatch):
        self._screen = pyte.Screen(80, 24)
        self._stream = pyte.Stream(self._screen)
        for name, value in {"TERM": "xterm", "WT_SESSION": "1", "COLUMNS": "80", "LINES": "24"}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(sys, "stdout", self)
        monkeypatch.setattr(sys, "stderr", self)

    def isatty(self):
        return True

    def write(self, text):
        self._stream.feed(text.replace("\n", "\r\n"))

    def lines(self):
        return "\n".join(line.rstrip() for line in self._screen.display).rstrip().splitlines()


def test_a_quick_call_shows_its_output_and_no_panel(later, capsys):
    reporter = Reporter(lambda: pytest.fail("progress was asked for"))
    reporter.text(0, 0, "stdout", "one ")
    reporter.text(1, 1, "stdout", "two\n")
    reporter.text(0, 0, "stdout", "line\nunfinished")
    reporter.text(1, None, "stderr", "between items\n")
    later(reporter, 0.9)
    reporter.close("done")
    assert capsys.readouterr() == (
        "[item 1] two\n[item 0] one line\n[item 0] unfinished\n",
        "[worker 1] between items\n",
    )


def test_a_quiet_call_shows_only_notices_and_the_summary_of_failures(later, capsys):
    reporter = Reporter(progress, quiet=True)
    reporter.text(0, 0, "stdout", "noise\n")
    reporter.rich(0, 0, "display_data", {"data": {"text/plain": "noise"}})
    reporter.failure(0, "a", ValueError("bad"))
    reporter.notice("workers restarted")
    later(reporter, 5)
    reporter.summarize_failures({0: KeyError("k")} | {i: ValueError(i) for i in range(1, 8)}, 1000)
    reporter.close("done")
    out, err = capsys.readouterr()
    assert (out + err).splitlines() == [
        "nbgpu: workers restarted",
        "nbgpu: 8 of 1,000 items failed:",
        "  items 1, 2, 3, 4, 5 and 2 more: ValueError: 1",
        "  item 0: KeyError: 'k'",
    ]


def test_a_flood_keeps_both_ends_and_counts_the_rest(later, capsys):
    reporter = Reporter(None)
    reporter.text(0, 0, "stdout", "".join(f"{i}\n" for i in range(10_000)))
    reporter.close("done")
    assert capsys.readouterr().out.splitlines() == [
        *(f"[item 0] {i}" for i in range(2000)),
        "nbgpu: 7,800 lines left out here",
        *(f"[item 0] {i}" for i in range(9800, 10_000)),
    ]


def test_a_long_trickle_loses_nothing(later, capsys):
    reporter = Reporter(None)
    for second in range(500):
        reporter.text(0, 0, "stdout", f"{second}\n" * 40)
        later(reporter, 1)
    assert len(capsys.readouterr().out.splitlines()) == 20_000


def test_a_flood_of_output_does_not_hide_a_failure(later, capsys):
    reporter = Reporter(None)
    reporter.text(0, 0, "stdout", "noise\n" * 10_000)
    reporter.failure(1, {"lr": 0.1}, ValueError("bad"))
    later(reporter, 0.1)
    assert capsys.readouterr().err == "nbgpu: item 1 ({'lr': 0.1}) failed: ValueError: bad\n"


def test_threads_may_write_while_another_shows(later, capsys):
    reporter = Reporter(None)

    def write(worker):
        for character in "".join(f"{i}\n" for i in range(300)):
            reporter.text(worker, worker, "stdout", character)

    threads = [threading.Thread(target=write, args=(worker,)) for worker in range(4)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        later(reporter, 0)
    reporter.close("done")
    lines = sorted(capsys.readouterr().out.splitlines(), key=lambda line: line[:8])
    assert lines == [f"[item {worker}] {i}" for worker in range(4) for i in range(300)]


def test_a_scripts_stdout_gets_no_notice_and_no_bar(capsys):
    reporter = Reporter(None)
    reporter.notice("routine")
    reporter.text(0, 0, "stderr", "\r1/2\r2/2\n")
    reporter.close("done")
    assert capsys.readouterr() == ("", "nbgpu: routine\n[item 0] 2/2\n")


def test_a_log_gets_few_lines_and_no_control_codes(later, capsys):
    reporter = Reporter(progress)
    for _ in range(600):
        later(reporter, 1)
    reporter.close("interrupted")
    log = capsys.readouterr().err
    assert log.count("nbgpu: 1 of 2 items") == 7
    assert "nbgpu: Interrupted after 2.0 s, 1 of 2 items done" in log
    assert "\x1b" not in log and "\r" not in log


def test_a_terminal_redraws_below_the_output(later, monkeypatch):
    terminal = Terminal(monkeypatch)
    reporter = Reporter(progress)
    for step in range(30):
        reporter.text(0, 1, "stdout", f"step {step}\n")
        reporter.text(0, 1, "stderr", f"\rbar {step}")
        later(reporter, 1)
    assert terminal.lines()[-4:] == [
        "[item 1] step 28",
        "[item 1] step 29",
        "nbgpu: 1 of 2 items, 1.0 items/s, 2.0 s elapsed",
        "[item 1] bar 29",
    ]
    reporter.close("done")
    assert terminal.lines()[-7:-4] == [
        "[item 1] step 29",
        "[item 1] bar 29",
        "nbgpu: Done in 2.0 s, 1 of 2 items",
    ]


def test_a_terminal_keeps_what_the_program_prints_meanwhile(later, monkeypatch):
    terminal = Terminal(monkeypatch)
    reporter = Reporter(progress)
    later(reporter, 1)
    print("first\nsecond")
    later(reporter, 1)
    reporter.close("done")
    assert terminal.lines()[0].endswith(" first") and terminal.lines()[1] == "second"


def test_a_stream_that_is_ascii_or_closed_fails_no_call(monkeypatch):
    ascii_only, closed = io.TextIOWrapper(io.BytesIO(), "ascii", newline="\n"), io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stdout", ascii_only)
    monkeypatch.setattr(sys, "stderr", closed)
    reporter = Reporter(None)
    reporter.text(0, 0, "stdout", "café\n")
    reporter.notice("lost")
    reporter.close("done")
    assert ascii_only.buffer.getvalue() == b"[item 0] caf?\n"
