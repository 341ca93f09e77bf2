import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from tqdm import std

from nbgpu._display.lines import Lines


def finished(*chunks):
    found = []
    lines = Lines(found.append)
    for chunk in chunks:
        lines.write(chunk)
    lines.end()
    return found


@pytest.fixture
def tqdm(monkeypatch):
    monkeypatch.setattr(std.tqdm, "monitor_interval", 0)
    return std.tqdm


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a\n\nb\n", ["a", "", "b"]),
        ("no newline", ["no newline"]),
        ("dos\r\nlines\r\n", ["dos", "lines"]),
        ("10%\r50%\r100%\n", ["100%"]),
        ("10%\r50%\r", ["50%"]),
        ("1/3\b\b\b2/3\n", ["2/3"]),
        ("old\r\x1b[Knew\n", ["new"]),
        ("\x1b[31mred\x1b[0m\n", ["\x1b[31mred\x1b[0m"]),
        ("\x1b[2J\x1b[?25lcalm\n", ["calm"]),
    ],
)
def test_lines_end_as_on_a_terminal_however_the_text_is_cut(text, expected):
    assert finished(text) == expected
    assert finished(*text) == expected


@settings(derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.text("ab \té", max_size=5), max_size=40))
def test_plain_lines_pass_unchanged(lines):
    assert finished("".join(f"{line}\n" for line in lines)) == lines


def test_an_endless_line_keeps_both_ends():
    [line] = finished("begin", *["x" * 1000] * 1000, "end")
    assert line.startswith("beginx") and line.endswith("xend")
    assert "[nbgpu: 990,008 characters left out]" in line


def test_a_bar_is_open_until_it_has_stayed_closed():
    found = []
    lines = Lines(found.append)
    lines.write("\r1/2\r\x1b[32m2/2\x1b[0m")
    lines.settle(100)
    assert (found, lines.open_lines()) == ([], ["2/2"])
    lines.write("\n")
    lines.settle(100)
    lines.settle(101)
    assert (found, lines.open_lines()) == (["\x1b[32m2/2\x1b[0m"], [])


def test_a_finished_bar_is_told_from_what_was_written_over_or_onto_it(tqdm):
    file, found, bars = io.StringIO(), [], []
    with tqdm(total=2, file=file, mininterval=0) as bar:
        tqdm.write("diverged", file=file)
        file.write("UserWarning: slow\n")
        bar.update(2)
    lines = Lines(found.append, bars.append)
    lines.write(file.getvalue())
    lines.end()
    assert found[0] == "diverged" and found[1].endswith("UserWarning: slow")
    assert len(bars) == 1 and " 2/2 " in bars[0]


def test_nested_bars_leave_what_they_would_on_a_terminal(tqdm):
    file = io.StringIO()
    options = {"file": file, "mininterval": 0, "bar_format": "{desc} {n}/{total}"}
    for epoch in tqdm(range(3), "epoch", **options):
        for _ in tqdm(range(4), "batch", leave=False, **options):
            pass
        tqdm.write(f"loss {epoch}", file=file)
    assert finished(file.getvalue()) == ["loss 0", "loss 1", "loss 2", "epoch 3/3"]


def test_nested_bars_are_open_together(tqdm):
    file = io.StringIO()
    options = {"file": file, "mininterval": 0, "bar_format": "{desc} {n}/{total}"}
    lines = Lines(pytest.fail)
    with tqdm(desc="epoch", total=3, **options), tqdm(desc="batch", total=4, **options) as inner:
        inner.update(2)
        lines.write(file.getvalue())
    assert lines.open_lines() == ["epoch 0/3", "batch 2/4"]
