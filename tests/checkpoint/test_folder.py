import errno
import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nbgpu._checkpoint import Checkpoint, recipe
from nbgpu._checkpoint import folder as folder_module
from nbgpu._util.errors import Error, Warning

OLD, NEW = (recipe(None, None, {"LR": rate}) for rate in (0.1, 0.2))
SEED, OTHER_SEED = ({"random": n, "numpy": 2**63 + n, "torch": n} for n in (1, 2))


def failing_with(code):
    def fail(*args, **kwargs):
        raise OSError(code, os.strerror(code))

    return fail


def test_results_are_found_by_item_wherever_it_now_stands(open_checkpoint):
    first = open_checkpoint()
    for key, value in zip(first.keys("abb"), ["A", None, "second B"], strict=True):
        first.save(key, value)
    later = open_checkpoint()
    assert later.load(later.keys("bcabb"), device=None) == {0: None, 2: "A", 3: "second B"}


def test_the_path_is_fixed_when_the_call_begins(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint = Checkpoint("here", OLD, None, seed_given=False, resume=False)
    monkeypatch.chdir(tmp_path.parent)
    checkpoint.save("key", 1)
    assert checkpoint.path == tmp_path / "here"
    assert len(list(tmp_path.glob("here/*/key.pkl"))) == 1


def test_a_change_is_refused_until_resumed(open_checkpoint):
    open_checkpoint(OLD).save("a", "old")
    with pytest.raises(Error, match=r"(?s)`LR` was 0\.1 and is now 0\.2.*--resume"):
        open_checkpoint(NEW)
    assert open_checkpoint(OLD).load(["a"], device=None) == {0: "old"}
    open_checkpoint(NEW, resume=True).save("b", "new")
    assert open_checkpoint(NEW).load(["a", "b"], device=None) == {0: "old", 1: "new"}
    with pytest.raises(Error, match=r"was 0\.2 and is now 0\.1"):
        open_checkpoint(OLD)


def test_the_stored_seed_wins_unless_one_is_given(open_checkpoint):
    assert open_checkpoint(OLD, SEED).seed == SEED
    assert open_checkpoint(OLD, OTHER_SEED).seed == SEED
    assert open_checkpoint(NEW, OTHER_SEED, resume=True).seed == SEED
    assert open_checkpoint(NEW, SEED, seed_given=True).seed == SEED
    for given in OTHER_SEED, None:
        with pytest.raises(Error, match="the seed differs"):
            open_checkpoint(NEW, given, seed_given=True)
    assert open_checkpoint(NEW, OTHER_SEED, seed_given=True, resume=True).seed == OTHER_SEED
    assert open_checkpoint(NEW, SEED).seed == OTHER_SEED


def test_a_changed_class_of_the_items_is_refused_until_resumed(open_checkpoint, session):
    session.run("class Model:\n    def loss(self): return 1")
    keys = open_checkpoint().keys(session.value("[Model()]"))
    session.run("class Model:\n    def loss(self): return 2")
    with pytest.raises(Error, match=r"`Model\.loss` changed"):
        open_checkpoint().keys(session.value("[Model()]"))
    assert open_checkpoint(resume=True).keys(session.value("[Model()]")) == keys
    assert open_checkpoint().keys(session.value("[Model()]")) == keys


@pytest.mark.parametrize("resume", [False, True])
def test_a_newer_format_is_left_alone(open_checkpoint, folder, resume):
    folder.mkdir(parents=True)
    (folder / "nbgpu-checkpoint.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(Error, match="has format 2.*Upgrade nbgpu"):
        open_checkpoint(resume=resume)
    assert [path.read_text() for path in folder.iterdir()] == ['{"format": 2}']


@pytest.mark.parametrize("content", [b"", b"[]", b"\xff\xfe\xfd", b'{"format": 1}', b'{"format": "1"}'])
def test_results_outlast_a_damaged_manifest(open_checkpoint, folder, content):
    open_checkpoint(OLD).save("a", 1)
    (folder / "nbgpu-checkpoint.json").write_bytes(content)
    with pytest.raises(Error, match="is damaged.*--resume"):
        open_checkpoint(NEW)
    assert open_checkpoint(NEW, resume=True).load(["a"], device=None) == {0: 1}


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"good", b"evil")]
)
def test_a_damaged_result_runs_again(open_checkpoint, folder, damage):
    checkpoint = open_checkpoint()
    for key in "ab":
        checkpoint.save(key, "good\n")
    [path] = folder.glob("*/a.pkl")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(Warning, match="1 saved result .* will run again.*item 0.*damaged"):
        assert checkpoint.load(["a", "b"], device=None) == {1: "good\n"}
    checkpoint.save("a", "again")
    assert checkpoint.load(["a"], device=None) == {0: "again"}


def test_the_users_files_stay(open_checkpoint, folder):
    folder.mkdir(parents=True)
    theirs = [folder / name for name in ("notes.txt", "probe", "a.pkl", "model.partial")]
    for path in theirs:
        path.write_text("mine")
    open_checkpoint(OLD).save("a", 1)
    open_checkpoint(NEW, resume=True).save("a", 2)
    assert [path.read_text() for path in theirs] == ["mine"] * 4


@pytest.mark.parametrize("name", ["file", "file/inner"])
def test_a_file_is_no_folder(tmp_path, name):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(Error, match="cannot be written: a file is in its place"):
        Checkpoint(tmp_path / name, OLD, None, seed_given=False, resume=False)


def test_a_folder_that_became_read_only_is_refused_before_anything_runs(open_checkpoint, monkeypatch):
    open_checkpoint()
    monkeypatch.setattr("pathlib.Path.write_bytes", failing_with(errno.EROFS))
    with pytest.raises(Error, match="cannot be written: Read-only file system"):
        open_checkpoint()


def test_a_full_disk_spoils_nothing(open_checkpoint, folder, monkeypatch):
    checkpoint = open_checkpoint()
    checkpoint.save("a", 1)
    before = set(folder.rglob("*"))
    monkeypatch.setattr(os, "fsync", failing_with(errno.ENOSPC))
    for key in "ab":
        with pytest.raises(Error, match="the disk is full"):
            checkpoint.save(key, 2)
    assert set(folder.rglob("*")) == before
    assert checkpoint.load(["a", "b"], device=None) == {0: 1}


def test_a_result_that_cannot_be_pickled_is_named(open_checkpoint):
    with pytest.raises(Error, match=r"A result \(a list\) cannot be saved.*lock"):
        open_checkpoint().save("a", [threading.Lock()])


def test_a_drive_needs_no_links_and_no_sync(through_disk, monkeypatch):
    for name in "link", "symlink", "fsync":
        monkeypatch.setattr(os, name, failing_with(errno.ENOTSUP))
    assert through_disk(1) == 1


def test_a_result_is_synced_before_it_gets_its_name(open_checkpoint, folder, monkeypatch):
    checkpoint, seen = open_checkpoint(), []

    def look(descriptor):
        seen.append([(path.suffix, path.stat().st_size) for path in folder.glob("*/a.pkl*")])

    monkeypatch.setattr(os, "fsync", look)
    checkpoint.save("a", 1)
    assert seen[0] == [(".partial", next(folder.glob("*/a.pkl")).stat().st_size)]


def test_calls_that_save_at_once_leave_whole_results(open_checkpoint):
    def call(number):
        checkpoint = open_checkpoint()
        for key in "abcde":
            checkpoint.save(key, bytes([number]) * 300_000)
            assert len(set(checkpoint.load([key], device=None)[0])) == 1

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(4)))


def test_the_loser_of_a_race_for_a_new_folder_cannot_spoil_it(open_checkpoint, monkeypatch):
    loser = open_checkpoint(OLD)
    with monkeypatch.context() as patch:
        patch.setattr(folder_module, "read_manifest", lambda path: None)
        winner = open_checkpoint(NEW)
    winner.save("a", "winner")
    loser.save("a", "loser")
    loser.save("b", "loser")
    assert open_checkpoint(NEW).load(["a", "b"], device=None) == {0: "winner"}


def test_a_folder_remembers_that_its_results_are_on_the_host(tmp_path):
    first = Checkpoint(tmp_path, OLD, SEED, seed_given=False, resume=False)
    assert not first.is_on_host
    first.mark_on_host()
    assert Checkpoint(tmp_path, NEW, SEED, seed_given=False, resume=True).is_on_host
