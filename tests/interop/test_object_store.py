"""A farm whose bytes are in a real S3 server."""

import hashlib
import random
from contextlib import contextmanager
from datetime import timedelta

import psutil
import pytest
from obstore.store import S3Store

from slotwise.blobs import upkeep
from slotwise.client import SlotwiseError, Task, TaskSpec
from slotwise.db.database import Database
from slotwise.dispatch import retention
from slotwise.tasks.store.tasks import TaskStore
from tests.support.http import fetch
from tests.support.s3 import SECRET_KEY, running_s3
from tests.support.shell import find_tool
from tests.support.waiting import wait_until

BIG = random.Random(1).randbytes(9 * 2**20 + 5)
COUNT = "".join(f"{number}\n" for number in range(1, 100_001)).encode()
SCRIPT = "seq 100000; echo note >&2; cat in/big in/small > copy; echo $SLOTWISE_TASK_ID > id"


@pytest.fixture(scope="module")
def s3():
    with running_s3(find_tool("minio"), disk_size="256m") as server:
        yield server


class StoredFarm:
    """A farm whose servers, and only they, can be given the store."""

    def __init__(self, farm, s3, prefix):
        self.farm, self.client, self.settings = farm, farm.client(), s3.settings(prefix)
        keys = {name.lower(): one for name, one in self.settings.items() if name.startswith("AWS")}
        url = self.settings["SLOTWISE_STORE_URL"]
        self.bucket = S3Store.from_url(url, config=keys, client_options={"allow_http": True})
        self.folder = farm.folder / "in"
        self.folder.mkdir()
        (self.folder / "big").write_bytes(BIG)
        (self.folder / "small").write_bytes(b"small")
        (self.folder / "empty").touch()

    def turn_on(self):
        for role in (*self.farm.all("api"), *self.farm.all("worker")):
            role.env |= self.settings
            role.restart()
        self.farm.wait_ready()

    def submit(self, before=":"):
        command = ["sh", "-c", f"{before}; {SCRIPT}"]
        return self.client.submit(TaskSpec(command, inputs=self.folder, collect=["copy", "id"]))

    def check_whole(self, task_id):
        task = self.client.wait(task_id, timeout=120)
        assert (task.state, len(task.attempts)) == (Task.SUCCEEDED, 1), task.message
        assert self.client.read_output(task_id) == (COUNT, b"note\n")
        copy, number = self.client.fetch(task, self.farm.folder / "got", overwrite=True)
        assert copy.read_bytes() == BIG + b"small"
        assert number.read_text() == f"{task_id}\n"
        copy.unlink()
        number.unlink()

    def objects(self):
        paths = {one["path"] for one in self.bucket.list().collect()}
        return {path for path in paths if not path.endswith("/probe")}

    def bytes_in_postgres(self):
        """Of all the chunks of files, and of the largest chunk of output."""
        files = "SELECT coalesce(sum(octet_length(data)), 0) FROM file_chunk"
        output = "SELECT coalesce(max(octet_length(data)), 0) FROM output"
        return self.farm.sql(files)[0][0], self.farm.sql(output)[0][0]

    def violations(self):
        invariants = self.farm.json("check", check=False)["invariants"]
        return [violation for one in invariants for violation in one["violations"]]

    def warnings(self):
        return " ".join(self.farm.json("status")["warnings"])


@pytest.fixture(scope="module")
def stored(new_farm, s3):
    with new_farm() as farm:
        stored = StoredFarm(farm, s3, "some/prefix")
        stored.earlier_task = stored.submit()
        stored.check_whole(stored.earlier_task)
        assert "SLOTWISE_STORE_URL" in farm.cli("move-to-store", check=False).stderr
        stored.turn_on()
        yield stored


def test_turning_it_on_strands_nothing_and_one_command_moves_the_rest(stored):
    stored.check_whole(stored.earlier_task)
    assert stored.bytes_in_postgres()[0] > 2 * len(BIG)

    assert stored.farm.json("move-to-store")["moved_bytes"] > 2 * len(BIG)

    file_bytes, output_bytes = stored.bytes_in_postgres()
    assert file_bytes == 0 and output_bytes <= 4096
    stored.check_whole(stored.earlier_task)
    assert stored.farm.json("move-to-store") == {"moved_bytes": 0}
    assert stored.violations() == []


def test_bytes_go_to_the_store_and_delete_takes_them_out(stored):
    before, (file_bytes, _) = stored.objects(), stored.bytes_in_postgres()
    task_id = stored.submit("tac in/big > more; env > env")
    stored.check_whole(task_id)
    assert stored.objects() > before and stored.bytes_in_postgres()[0] == file_bytes
    assert SECRET_KEY not in str(psutil.Process(stored.farm.all("bot")[0].pid).environ())

    stored.client.delete(task_id)

    assert stored.objects() == before
    stored.check_whole(stored.earlier_task)


def test_a_large_file_goes_in_parts_and_may_have_100_gib(stored, tmp_path):
    (tmp_path / "new").write_bytes(content := BIG[::-1])
    before = stored.objects()
    task_id = stored.client.submit(TaskSpec(["sha256sum", "new"], inputs=tmp_path / "new"))
    stored.client.wait(task_id)
    assert (
        stored.client.read_output(task_id)[0][:64].decode() == hashlib.sha256(content).hexdigest()
    )
    assert len(stored.objects() - before) == 2

    with (tmp_path / "huge").open("wb") as file:
        file.truncate(100 * 2**30 + 1)
    done = stored.farm.cli("submit", "--input", tmp_path / "huge", "true", check=False)
    assert "limit of 100 GiB" in done.stderr


@pytest.mark.parametrize(
    ("harm", "heal", "cause"), [("kill", "start", "is not answering"), ("fill", "free", "is full")]
)
def test_a_store_that_is_down_or_full_delays_results_and_loses_none(stored, s3, harm, heal, cause):
    go = stored.farm.folder / f"go-{harm}"
    waiting = f"touch {go}.$SLOTWISE_TASK_ID; until [ -e {go} ]; do sleep 0.1; done"
    ids = [stored.submit(waiting) for _ in range(3)]
    wait_until(lambda: all(go.with_suffix(f".{one}").exists() for one in ids))
    s3.do(harm)
    try:
        go.touch()
        named = f"the object store {stored.settings['SLOTWISE_STORE_URL']} {cause}"
        wait_until(lambda: named in stored.warnings())
        page = (stored.farm.dashboard, f"/tasks/{ids[0]}", stored.farm.admin_token)
        wait_until(lambda: named in fetch(*page).text)
        # A task with little output needs no store.
        assert stored.farm.cli("run", "echo", "hi").stdout == "hi\n"
        assert {stored.client.get(one).state for one in ids} == {Task.RUNNING}
    finally:
        s3.do(heal)

    for task_id in ids:
        stored.check_whole(task_id)
    assert stored.violations() == []


@contextmanager
def without_object(stored, path):
    data = stored.bucket.get(path).bytes()
    stored.bucket.delete(path)
    yield
    stored.bucket.put(path, data)


def test_check_finds_a_missing_object(stored):
    task_id = stored.submit()
    stored.check_whole(task_id)
    query = "SELECT object::text FROM output WHERE key >> 25 = %s AND object IS NOT NULL"
    name = stored.farm.sql(query, int(task_id))[0][0]
    with without_object(stored, next(path for path in stored.objects() if name in path)):
        assert stored.violations() == [
            f"the output of task {task_id}: the object {name} is missing"
        ]
        with pytest.raises(SlotwiseError, match="has no object"):
            stored.client.read_output(task_id)


@pytest.mark.parametrize("name", ["big", "small"])
def test_a_lost_file_is_mended_by_uploading_it_again(stored, name):
    stored.check_whole(stored.submit())
    sha256 = hashlib.sha256((stored.folder / name).read_bytes()).hexdigest()
    query = "SELECT object::text FROM file_chunk JOIN upload ON id = upload_id WHERE sha256 = %s"
    stored.farm.cli("move-to-store")
    lost = stored.farm.sql(query, sha256)[0][0]
    stored.bucket.delete(next(path for path in stored.objects() if lost in path))
    assert stored.violations() == [f"the file {sha256}: the object {lost} is missing"]

    stored.check_whole(stored.submit())

    assert stored.violations() == []


async def test_orphans_are_swept_and_retention_removes_objects(stored, monkeypatch):
    for name, value in stored.settings.items():
        monkeypatch.setenv(name, value)
    database = Database(stored.farm.database_url)
    store = TaskStore(database, stored.settings["SLOTWISE_STORE_URL"])

    async def do_chores():
        for chore in retention.chores(store, 86400):
            position, rest_seconds = 0, 0
            while rest_seconds < chore.interval_seconds:
                position, rest_seconds = await chore.step(position)

    try:
        orphan = await store.blobs.objects.put(b"never named")
        neighbour = f"another-farm/{orphan}"
        stored.bucket.put(neighbour, b"not ours")
        await do_chores()
        assert await store.blobs.objects.has(orphan)

        monkeypatch.setattr(upkeep, "ORPHAN_AGE", timedelta(minutes=-1))
        await do_chores()
        assert not await store.blobs.objects.has(orphan)
        assert stored.violations() == []

        monkeypatch.setattr(upkeep, "ORPHAN_AGE", timedelta(days=1))
        times = {"task": "created_at", "task_result": "ended_at", "file": "touched_at"}
        for table, column in times.items():
            stored.farm.sql(f"UPDATE {table} SET {column} = {column} - interval '2 days'")
        await do_chores()
        assert stored.objects() == {neighbour}
    finally:
        await database.close()
