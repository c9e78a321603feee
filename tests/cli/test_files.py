import hashlib
import os
from pathlib import Path

import pytest


def test_inputs_are_shipped_and_results_come_back(slotwise, tmp_path):
    Path("data/deep").mkdir(parents=True)
    big = os.urandom(2**21 + 1)
    Path("data/deep/big").write_bytes(big)
    Path("data/empty").touch()
    Path("tools").mkdir()
    Path("tools/go").write_text("#!/bin/sh\nmkdir out; cat data/deep/big data/empty > out/copy\n")
    Path("tools/go").chmod(0o755)
    inputs = ("--input", "data", "--input", tmp_path / "tools/go")
    assert "scratch directory" in slotwise("run", *inputs, "--collect", "out/*", "./go").err
    assert slotwise("fetch", *slotwise.newest_id(), "-o", "got").out == "got/out/copy\n"
    assert Path("got/out/copy").read_bytes() == big


def test_fetch_keeps_a_local_file_that_differs_unless_told(slotwise):
    Path("result").write_text("mine")
    slotwise("run", "--input", "result", "--collect", "result", "sh", "-c", "printf new > result")
    (task_id,) = slotwise.newest_id()
    assert "--overwrite" in slotwise("fetch", task_id, code=1).err
    assert Path("result").read_text() == "mine"
    slotwise("fetch", task_id, "--overwrite")
    slotwise("fetch", task_id)
    assert Path("result").read_text() == "new"


def test_each_element_of_an_array_is_fetched_into_its_own_folder(slotwise):
    Path("seed").touch()
    options = ("--array", "3-4", "--input", "seed", "--collect", "n")
    slotwise("run", *options, "sh", "-c", "echo $SLOTWISE_ARRAY_INDEX > n")
    slotwise("fetch", *slotwise.newest_id())
    assert [Path(path).read_text() for path in ("3/n", "4/n")] == ["3\n", "4\n"]


def test_the_streams_are_also_written_to_files(slotwise):
    slotwise("run", "--output", "%J.out", "--error", "err", "sh", "-c", "echo a; echo b >&2")
    (task_id,) = slotwise.newest_id()
    assert (Path(f"{task_id}.out").read_text(), Path("err").read_text()) == ("a\n", "b\n")


def too_big(path):
    path.touch()
    os.truncate(path, 2**30 + 1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda path: path.symlink_to("../private"), "is a link"),
        (lambda path: path.symlink_to(".."), "is a link"),
        (os.mkfifo, "not a plain file"),
        (too_big, "over the limit of 1 GiB"),
    ],
)
def test_a_folder_with_something_unfit_to_ship_is_refused(slotwise, make, cause):
    Path("private").write_text("key")
    Path("data").mkdir()
    make(Path("data/odd"))
    assert cause in slotwise("submit", "--input", "data", "true", code=1).err


def test_another_user_gets_neither_a_collected_file_nor_its_hash(slotwise, farm, monkeypatch):
    task_id = slotwise.submit("--collect", "pin", "sh", "-c", "printf 1234 > pin")
    slotwise("wait", task_id)
    sha256 = hashlib.sha256(b"1234").hexdigest()
    assert sha256 in slotwise("show", task_id, "--json").out
    monkeypatch.setenv("SLOTWISE_TOKEN", farm.token("user", "bob"))
    assert sha256 not in slotwise("show", task_id, "--json").out + slotwise("ls", "--json").out
    assert sha256 not in str(farm.client(farm.token("viewer", "eve")).wait_all([task_id]))
    assert "only alice or an admin" in slotwise("fetch", task_id, code=1).err
