"""A later pass that changes a file at the worst moment never shows in what an earlier one reads.

Each process of a loop is played by a `Claims` of its own, on one journal.
"""

import os

import pytest

from nbgpu._files import accesses
from nbgpu._files.journal import UNDONE, Journal
from nbgpu._files.uses import Access
from nbgpu._loops.files.claimant import Claimant
from nbgpu._loops.files.claims import GO_ON, LISTING, WAIT, Claims
from nbgpu._loops.files.stand_ins import stand_ins
from nbgpu._loops.plan import FilePlan
from nbgpu._loops.record.pass_files import PassFiles
from nbgpu._loops.replay.step_files import StepFiles


class Waits(Exception):
    pass


class OtherPass(Claimant):
    def wait_for_turn(self, key):
        raise Waits

    def write(self, path):
        self.access(Access.OVERWRITE, str(path))
        path.write_text("later")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "out").mkdir()
    return (tmp_path / "out").resolve()


@pytest.fixture
def process(tmp_path):
    Journal.create(str(tmp_path))
    made = []
    yield lambda: made.append(Claims(str(tmp_path))) or made[-1]
    for claims in made:
        claims.journal.close()


def before_entries(claims, **actions):
    """Have each action happen once, just before this process writes an entry with that word."""
    add = claims.journal.add

    def add_late(word, *rest):
        actions.pop(word, lambda: None)()
        add(word, *rest)

    claims.journal.add = add_late


def work_of(claims, index, monkeypatch):
    files = PassFiles(claims, FilePlan(claims.journal.folder, None, may_break=False), index, [])
    monkeypatch.setattr(accesses, "_observer", files)
    return files


def test_a_pass_waits_again_for_a_file_that_is_made_as_its_turn_comes(folder, process, monkeypatch):
    notebook, worker = process(), process()
    OtherPass(process(), 0).write(folder / "first")

    def undo_later_pass():
        (folder / "later").unlink()
        notebook.add(UNDONE, 2)

    def make_later_file():
        OtherPass(process(), 2).write(folder / "later")
        before_entries(worker, **{WAIT: undo_later_pass})

    before_entries(worker, **{WAIT: lambda: setattr(notebook.journal, "turn", 1), GO_ON: make_later_file})
    files = work_of(worker, 1, monkeypatch)
    files.locked(files.access, Access.LIST, str(folder))
    monkeypatch.undo()
    assert os.listdir(folder) == ["first"]


def test_a_scan_has_the_names_of_the_moment_of_its_call(folder, process, monkeypatch):
    (folder / "first").touch()
    [scandir] = {each for home, name, each in stand_ins() if home is os and name == "scandir"}
    work_of(process(), 0, monkeypatch)
    with scandir(folder) as entries:
        monkeypatch.undo()
        OtherPass(process(), 1).write(folder / "later")
        assert [each.name for each in entries] == ["first"]


@pytest.mark.parametrize("kind", [Access.LIST, Access.LOOK])
def test_a_name_is_not_looked_for_while_its_file_is_being_replaced(folder, process, monkeypatch, kind):
    path, remove, outcomes = folder / "old", os.remove, []
    path.touch()

    def remove_and_look(file):
        remove(file)
        with pytest.raises(Waits) as waits:
            OtherPass(process(), 0).access(kind, str(folder if kind is Access.LIST else path))
        outcomes.append(waits.type)

    monkeypatch.setattr(os, "remove", remove_and_look)
    OtherPass(process(), 1).write(path)
    assert outcomes == [Waits]


def test_a_folder_that_a_later_pass_makes_again_is_not_there_yet(folder, process):
    path, first = folder / "sub", OtherPass(process(), 0)
    for kind, change in [(Access.MAKE_FOLDER, path.mkdir), (Access.REMOVE_FOLDER, path.rmdir)]:
        first.access(kind, str(path))
        change()
    process().journal.turn = 1
    OtherPass(process(), 2).access(Access.MAKE_FOLDER, str(path))
    path.mkdir()
    assert OtherPass(process(), 1).is_hidden(str(path))


def test_a_glob_lacks_the_file_of_a_pass_that_is_undone_just_then(folder, process):
    OtherPass(process(), 1).write(folder / "later")

    def listing():
        if names := os.listdir(folder):
            (folder / "later").unlink()
            process().add(UNDONE, 1)
        return names

    assert OtherPass(process(), 0).match(str(folder), "*", listing) == []


def test_a_look_misses_the_folder_of_a_pass_that_is_undone_just_then(folder, process, monkeypatch):
    path, stat = folder / "later", os.stat
    OtherPass(process(), 1).access(Access.MAKE_FOLDER, str(path))
    path.mkdir()

    def stat_and_undo(file):
        status = stat(file)
        os.rmdir(file)
        process().add(UNDONE, 1)
        return status

    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", stat_and_undo)
        [look] = {each for home, name, each in stand_ins() if home is os and name == "stat"}
    monkeypatch.setattr(accesses, "_observer", OtherPass(process(), 0))
    with pytest.raises(FileNotFoundError):
        look(path)


@pytest.mark.parametrize("kind", [Access.LIST, Access.LOOK, Access.READ])
@pytest.mark.parametrize("moment", ["before", "claim", "change"])
def test_a_later_pass_leaves_alone_what_the_bookkeeping_is_reading(folder, process, kind, moment):
    path, worker, cleared = folder / "later", process(), []
    steps = StepFiles(process(), 0, None, cleared.append)

    def read():
        steps.access(kind, str(folder if kind is Access.LIST else path))

    read() if moment == "before" else before_entries(worker, **{moment: read})
    try:
        OtherPass(worker, 1).write(path)
    except Waits:
        assert not path.exists()
    else:
        assert cleared  # The notebook has seen its claim, and undoes it before it reads.


def test_what_the_bookkeeping_has_read_holds_up_no_pass_in_a_later_turn(folder, process):
    notebook = process()
    StepFiles(notebook, 0, None, pytest.fail).access(Access.LIST, str(folder))
    notebook.journal.turn = 1
    OtherPass(process(), 2).write(folder / "later")
    notebook.catch_up()
    assert notebook.holders[LISTING + str(folder)] == [2]
