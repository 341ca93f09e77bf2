"""An item that has read a file learns of another's write, however the two fall in time."""

import os

import pytest

from nbgpu._files import turns
from nbgpu._files.holds import Holds
from nbgpu._files.uses import Access


@pytest.fixture
def folder(tmp_path):
    (tmp_path / str(os.getpid())).mkdir()
    return str(tmp_path)


def come_and_go(folder, path):
    other = Holds(folder, "call", print)
    other.take(path)
    other.release()


def test_a_hold_that_comes_and_goes_just_before_ours_is_told_of(folder, monkeypatch):
    ours = Holds(folder, "call", print)
    assert not ours.take("untouched")
    link = ours._try_link
    monkeypatch.setattr(ours, "_try_link", lambda *names: come_and_go(folder, "rows") or link(*names))
    assert ours.take("rows")


def test_a_write_that_leaves_the_size_and_the_time_has_the_reader_run_again(folder, tmp_path):
    (counter := tmp_path / "counter").write_text("1")
    come_and_go(folder, str(counter))
    item = turns.Turns(folder, "call", print)
    item.access(Access.READ, str(counter))
    come_and_go(folder, str(counter))
    with pytest.raises(turns.RunAgain):
        item.access(Access.OVERWRITE, str(counter))


def test_an_item_that_fails_on_a_file_which_another_is_writing_runs_again(folder, tmp_path):
    (counter := tmp_path / "counter").touch()
    come_and_go(folder, str(counter))
    item = turns.Turns(folder, "call", print)
    item.access(Access.READ, str(counter))
    Holds(folder, "call", print).take(str(counter))
    item._blame_others()
    assert item.must_run_again
