"""Writing under a folder, and finding what to collect."""

import hashlib
import os

import pytest

from slotwise.bot.keeper.files.collect import CollectedFiles
from slotwise.common import files
from slotwise.common.errors import InputError

HASH = hashlib.sha256(b"data").hexdigest()


@pytest.mark.parametrize(
    "path", ["", ".", "/etc/x", "../x", "a/../../x", "a\0", "\udcff", "a" * 2000]
)
def test_a_path_that_could_leave_its_folder_is_refused(path):
    with pytest.raises(InputError):
        files.relative_path(path)


def test_a_file_appears_only_if_it_matches_its_hash(tmp_path):
    with files.write_under(tmp_path, "./a//tool", HASH, executable=True) as file:
        file.write(b"data")
    with (
        pytest.raises(InputError, match="hash"),
        files.write_under(tmp_path, "a/tool", HASH) as file,
    ):
        file.write(b"other")
    assert os.listdir(tmp_path / "a") == ["tool"]
    assert (tmp_path / "a/tool").read_bytes() == b"data"
    assert os.access(tmp_path / "a/tool", os.X_OK)


def test_writing_follows_no_link(tmp_path):
    inside, outside = tmp_path / "in", tmp_path / "out"
    inside.mkdir()
    outside.mkdir()
    (inside / "folder").symlink_to(outside)
    (inside / "file").symlink_to(outside / "file")
    with pytest.raises(InputError, match="link"), files.write_under(inside, "folder/x", HASH):
        pass
    with files.write_under(inside, "file", HASH) as file:
        file.write(b"data")
    assert os.listdir(outside) == []


@pytest.fixture
def results(tmp_path, monkeypatch):
    for name in ("work/a.log", "work/.b.log", "work/out/c.log", "work/out/d/e.txt", "secret/s.log"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"data")
    monkeypatch.chdir(tmp_path / "work")
    os.symlink("../secret", "away")
    os.symlink("../secret/s.log", "stolen.log")
    os.symlink("a.log", "latest")
    os.symlink("..", "out/loop")
    os.mkfifo("pipe.log")


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        (["*.log"], ["a.log"]),
        (["**/*.log", "a.log"], ["a.log", "out/c.log"]),
        (["out/"], ["out/c.log", "out/d/e.txt"]),
        (["out/**"], ["out/c.log", "out/d/e.txt"]),
        (["latest", ".*.log"], ["latest", ".b.log"]),
        (["away/*", "away", "stolen.log", "nothing"], []),
    ],
)
def test_globs_find_regular_files_inside_the_directory(results, patterns, expected):
    collection = CollectedFiles(patterns)
    assert collection.files == [(path, HASH, 4, False) for path in expected]
    assert not collection.errors


@pytest.mark.parametrize(
    "limit",
    [
        ("OBJECT_STORE_LIMITS", files.SizeLimits(3, 9)),
        ("OBJECT_STORE_LIMITS", files.SizeLimits(4, 7)),
        ("MAX_TASK_FILES", 1),
    ],
)
def test_going_over_a_limit_is_reported(results, monkeypatch, limit):
    monkeypatch.setattr(files, *limit)
    collection = CollectedFiles(["out"])
    assert any("limit" in error for error in collection.errors)
