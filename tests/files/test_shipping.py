"""Shipping a project: what goes, how it travels, and the bot's cache."""

import hashlib
import io
import os
from pathlib import Path

import grpc
import pytest

from slotwise.bot.files.input_cache import InputCache
from slotwise.bot.files.input_tree import InputTree
from slotwise.client import SlotwiseError, Task, inputs
from slotwise.client.inputs import Inputs
from slotwise.common.channels import bearer, open_channel
from slotwise.common.errors import InputError
from slotwise.common.files import BATCH_FILES, SMALL_FILE_BYTES
from slotwise.v1 import files_pb2 as pb
from slotwise.v1.files_pb2_grpc import FilesStub
from slotwise.v1.task_pb2 import File, FileList


def sha(data):
    return hashlib.sha256(data).hexdigest()


def make(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / ".git"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / ".git/settings"))
    names = "a.c a.o keep.o local mine build/x.o src/b.c src/b.o src/gen/c src/b.tmp data/d data/e"
    make(dict.fromkeys([*names.split(), "dist/w", "lib/.git", "lib/l.o"], ""))
    make(
        {
            ".gitignore": "\ufeff*.o\r\n!keep.o\r\n!\r\nbuild/\r\ndata/**\r\n!data/e\r\n",
            "src/.gitignore": "*.tmp\n!b.o\n",
            "dist/.gitignore": "*",
            ".git/info/exclude": "local",
            ".git/settings/git/ignore": "mine",
        }
    )


SOURCES = "src/.gitignore src/b.c src/b.o"


@pytest.mark.parametrize(
    ("paths", "exclude", "shipped"),
    [
        (".", "", f".gitignore a.c keep.o data/e dist lib/l.o {SOURCES} src/gen/c"),
        ("src a.o src/b.tmp", "gen *.tmp", f"{SOURCES} a.o src/b.tmp"),
        ("src", "./src/gen/", SOURCES),
        ("build dist", "", "build/x.o dist/.gitignore dist/w"),
        ("data", "", "data/e"),
    ],
)
def test_what_git_ignores_is_left_out_unless_it_is_named(project, paths, exclude, shipped):
    assert set(Inputs(paths.split(), exclude.split()).found) == set(shipped.split())


def test_too_many_files_are_refused(project, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_INPUT_FILES", 3)
    with pytest.raises(InputError, match="limit of 3 files"):
        Inputs(["src"], [])


def test_a_project_arrives_as_it_is_with_a_line_on_what_was_left_out(slotwise):
    make({".git/HEAD": "", ".gitignore": "*.o", "a.o": "", "skip": "", "src/a": "A", "src/b": "A"})
    Path("src/b").chmod(0o755)
    Path("empty/too").mkdir(parents=True)
    links = {"up": "src/..", "src/peer": "../src/a", "whole": os.getcwd() + "/src", "none": "a.o"}
    for path, target in links.items():
        os.symlink(target, path)
    listing = "find . -mindepth 1 -printf '%p %y %l\n'; cat whole/peer; test -x src/b -a ! -x src/a"

    done = slotwise("run", "--input", ".", "--exclude", "skip", "sh", "-c", listing)

    assert sorted(map(str.strip, done.out.splitlines())) == [
        *("./.gitignore f", "./empty d", "./empty/too d", "./none l a.o", "./src d", "./src/a f"),
        *("./src/b f", "./src/peer l ../src/a", "./up l .", "./whole l src", "A"),
    ]
    assert "as git ignores them: 'a.o', '.git/'." in done.err


def test_an_empty_folder_still_gives_a_scratch_directory(slotwise):
    assert slotwise("run", "--input", ".", "pwd").out.strip() != os.getcwd()


def test_many_files_travel_as_one_list_and_a_repeat_sends_no_content(slotwise, farm):
    salt, count = os.urandom(8).hex(), BATCH_FILES + 50
    make({f"in/{number % 7}/{number}": f"{salt} {number}\n" for number in range(count)})
    Path("in/large").write_text(large := "x" * SMALL_FILE_BYTES + salt + "\n")
    script = ("--input", "in", "--collect", "in/3", "sh", "-c")
    script += ("cat in/large in/?/* | sort -u | wc -l; echo spoilt | tee in/large > in/0/0",)

    assert int(slotwise("run", *script).out) == count + 1
    task = slotwise.json("show", *slotwise.newest_id())
    assert [(one["kind"], one["entries"]) for one in task["inputs"]] == [("LIST", count + 1)]
    assert len(slotwise("fetch", task["id"], "-o", "got").out.split()) == count // 7
    assert Path("got/in/3/3").read_text() == f"{salt} 3\n"

    # Neither the client nor the bot can now move this content without its hash giving it away.
    hashes = [sha(large.encode()), sha(f"{salt} 0\n".encode())]
    spoil = "UPDATE file_chunk SET data = 'x' FROM upload WHERE id = upload_id AND sha256 = ANY(%s)"
    farm.sql(spoil, hashes)
    touched = "SELECT max(touched_at) FROM file WHERE sha256 = ANY(%s)"
    before = farm.sql(touched, hashes)
    again = slotwise("run", "--input", "in", "cat", "in/0/0", "in/large").out
    assert again == f"{salt} 0\n{large}"
    assert farm.sql(touched, hashes) == before
    slotwise("delete", task["id"], *slotwise.newest_id())


def link(path, target):
    return File(path=path, kind=File.LINK, target=target)


EMPTY = {"sha256": sha(b""), "size_bytes": 0}
ESCAPES = [
    [File(path="../x", **EMPTY)],
    [File(path="/x", kind=File.FOLDER)],
    [link("a", "/etc")],
    [link("a", "..")],
    [link("a/b", "../../c")],
    [link("./a/./b", "../..")],
    [link("a", "")],
    [link("a", "."), link("b", "a/..")],
    [link("a/b", ".."), link("a/b/c", "../..")],
    [link("a", "b"), File(path="a/x", **EMPTY)],
    [link("a", "b"), File(path="a", **EMPTY)],
    [File(path="a", **EMPTY), File(path="b", kind=File.LIST, **EMPTY)],
]


class Files:
    """The Files service, as one user."""

    def __init__(self, farm, channel, user):
        token = farm.token("user", user)
        self.stub, self.metadata, self.client = (
            FilesStub(channel),
            bearer(token),
            farm.client(token),
        )

    def upload(self, *contents):
        files = [pb.FileContent(sha256=sha(data), data=data) for data in contents]
        self.stub.UploadFiles(pb.UploadFilesRequest(files=files), metadata=self.metadata)

    def add_list(self, data):
        self.upload(data)
        self.stub.AddFileList(pb.AddFileListRequest(sha256=sha(data)), metadata=self.metadata)

    def run(self, *entries):
        return self.client.wait(self.client.submit(Task(command=["true"], inputs=entries))).id

    def download(self, task_id, data, listed):
        request = pb.DownloadFilesRequest(
            task_id=task_id, sha256s=[sha(data)], list_sha256=sha(listed)
        )
        return self.stub.DownloadFiles(request, metadata=self.metadata).files[0].data


@pytest.fixture
def users(farm):
    with open_channel(farm.server, None) as channel:
        yield Files(farm, channel, "ann"), Files(farm, channel, "bob")


def test_a_path_that_would_leave_the_scratch_directory_is_refused_everywhere(users, tmp_path):
    ann, _ = users
    ann.upload(b"")
    for entries in ESCAPES:
        with pytest.raises(SlotwiseError) as refusal:
            ann.run(*entries)
        assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT, entries
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            ann.add_list(FileList(files=entries).SerializeToString())
        with pytest.raises(InputError):
            InputTree(str(tmp_path / "scratch"), entries, InputCache(tmp_path / "cache"), "ann")
    assert os.listdir(tmp_path) == ["cache"]


def test_a_list_gives_nobody_a_file_that_they_do_not_hold(users):
    ann, bob = users
    secret = os.urandom(9)
    data = FileList(files=[File(path="a", sha256=sha(secret), size_bytes=9)]).SerializeToString()
    whole = File(kind=File.LIST, sha256=sha(data), size_bytes=len(data), entries=1)
    ann.upload(secret)
    ann.add_list(data)
    assert ann.download(ann.run(whole), secret, data) == secret

    with pytest.raises(grpc.RpcError, match="has not been uploaded"):
        bob.add_list(data)
    with pytest.raises(SlotwiseError, match="no such list"):
        bob.run(whole)
    as_plain_file = bob.run(File(path="list", sha256=sha(data), size_bytes=len(data)))
    with pytest.raises(grpc.RpcError, match="no such file"):
        bob.download(as_plain_file, secret, data)


def test_a_bad_batch_or_list_is_refused(users):
    ann, _ = users
    forged = pb.UploadFilesRequest(files=[pb.FileContent(sha256=sha(b"a"), data=b"b")])
    for call in (
        lambda: ann.stub.UploadFiles(forged, metadata=ann.metadata),
        lambda: ann.upload(bytes(SMALL_FILE_BYTES + 1)),
        lambda: ann.upload(*[b""] * (BATCH_FILES + 1)),
        lambda: ann.add_list(b"\xff not a list"),
    ):
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            call()


def cached(cache, user, data):
    target = io.BytesIO()
    return cache.copy_to(user, sha(data), target) and target.getvalue() == data


def test_the_cache_is_bounded_private_and_checked(tmp_path):
    a, b, c = (letter * 40_000 for letter in (b"a", b"b", b"c"))
    cache = InputCache(tmp_path, max_bytes=100_000)
    cache.add("ann", [(sha(data), len(data), data) for data in (a, b)])
    assert cached(cache, "ann", a) and not cached(cache, "bob", a)

    cache.add("ann", [(sha(c), len(c), c)])
    assert len(os.listdir(tmp_path)) == 2
    cache = InputCache(tmp_path, max_bytes=100_000)
    assert [cache.has("ann", sha(data)) for data in (a, b, c)] == [True, False, True]

    for entry in tmp_path.iterdir():
        entry.write_bytes(b)
    assert not cache.copy_to("ann", sha(a), io.BytesIO())
    assert not cache.has("ann", sha(a))
