import asyncio
import hashlib
import random

import grpc
import pytest
from grpc import StatusCode

from slotwise.api import files_service as service
from slotwise.common.channels import bearer, open_async_channel
from slotwise.common.files import CHUNK_BYTES, DATABASE_LIMITS, MAX_TASK_FILES
from slotwise.common.ids import task_key
from slotwise.db.bulk import Writes, upsert_sql
from slotwise.db.notifications import Listener
from slotwise.db.schema.tasks import task_to_run
from slotwise.db.statements import Statement
from slotwise.dispatch.retention import forget_leftovers
from slotwise.server.rpc import RpcServer
from slotwise.server.settings import ListenSettings
from slotwise.server.tokens import Authenticator, create_token
from slotwise.tasks.store.rows import ToRun
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1 import files_pb2 as pb
from slotwise.v1.admin_pb2 import Token
from slotwise.v1.attempts_pb2 import AttemptRef
from slotwise.v1.files_pb2_grpc import FilesStub
from slotwise.v1.stored_pb2 import Claims
from tests.support.waiting import eventually

BIG = random.Random(1).randbytes(2 * CHUNK_BYTES + 17)
ATTEMPT = AttemptRef(task_id="1", attempt_token="the attempt's token")
TOKENS = {
    "ann": Token(name="ann", role="user"),
    "confined ann": Token(name="ann", role="user", namespaces=["other"]),
    "bob": Token(name="bob", role="user"),
    "admin": Token(name="root", role="admin"),
    "bot": Token(name="ann", role="bot"),
}


def sha(data):
    return hashlib.sha256(data).hexdigest()


class Files:
    """The service, with ann's task 1 running."""

    def __init__(self, database, stub, secrets):
        self.database, self.stub, self.secrets = database, stub, secrets

    async def begin(self, who, data, sent=None, **stated):
        call = self.stub.UploadFile(metadata=bearer(self.secrets[who]))
        fields = {"sha256": sha(data), "size_bytes": len(data), **stated}
        await call.write(pb.UploadFileRequest(data=data[:sent], **fields))
        return call

    async def upload(self, who, data, piece_bytes=700_000, **stated):
        fields = {"sha256": sha(data), "size_bytes": len(data), **stated}
        messages = [pb.UploadFileRequest(**fields)] + [
            pb.UploadFileRequest(data=data[at : at + piece_bytes])
            for at in range(0, len(data), piece_bytes)
        ]
        await self.stub.UploadFile(iter(messages), metadata=bearer(self.secrets[who]))

    async def download(self, who, data, task_id="1", **more):
        request = pb.DownloadFileRequest(sha256=sha(data), task_id=task_id, **more)
        call = self.stub.DownloadFile(request, metadata=bearer(self.secrets[who]))
        return b"".join([chunk.data async for chunk in call])

    async def missing(self, who, *hashes):
        request = pb.FindMissingFilesRequest(sha256s=hashes)
        reply = await self.stub.FindMissingFiles(request, metadata=bearer(self.secrets[who]))
        return list(reply.sha256s)

    async def count(self, table):
        return (await self.database.rows(f"SELECT count(*) FROM {table}"))[0][0]

    async def until_count(self, table, count):
        async def reached():
            return await self.count(table) == count

        await eventually(reached)

    async def run_attempt(self, number, token):
        claims = Claims(members=[Claims.Member(attempt_token=token)], size=1)
        row = ToRun(task_key(1), "RUNNING", "ann", "p", "q", 100, attempts=number, claims=claims)
        writes = Writes()
        writes.add_rows(Statement(upsert_sql(task_to_run)), [row.to_row()])
        await writes.run(self.database)


@pytest.fixture
async def files(database):
    settings = ListenSettings(database_url=database.url, listen="127.0.0.1:0")
    server = RpcServer(settings, Authenticator(database, Listener(database.url)), database.storage)
    server.add(pb.DESCRIPTOR.services_by_name["Files"], service.FilesService(TaskStore(database)))
    secrets = {who: (await create_token(database, token)).secret for who, token in TOKENS.items()}
    await database.run(
        "INSERT INTO task (id, user_name, pool, namespace, created_at, spec) "
        "VALUES (1, 'ann', 'p', 'default', now(), ''), (2, 'bob', 'p', 'default', now(), '')"
    )
    async with open_async_channel(f"127.0.0.1:{await server.start()}") as channel:
        files = Files(database, FilesStub(channel), secrets)
        await files.run_attempt(1, ATTEMPT.attempt_token)
        yield files
    await server.stop()


async def refusal(call):
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return caught.value.code()


async def finish(call, rest):
    await call.write(pb.UploadFileRequest(data=rest))
    await call.done_writing()
    await call


async def test_a_file_of_any_size_comes_back_as_it_was_sent(files):
    for data in (b"", b"x", BIG[:CHUNK_BYTES], BIG):
        await files.upload("bot", data, attempt=ATTEMPT)
        assert await files.download("ann", data) == data


async def test_tiny_messages_are_stored_as_whole_chunks(files):
    await files.upload("ann", BIG[:300], piece_bytes=1)
    assert await files.count("file_chunk") == 1


async def test_content_that_is_not_as_stated_is_refused_and_leaves_nothing(files):
    for stated in (
        {"sha256": sha(b"other")},
        {"sha256": sha(BIG).upper()},
        {"size_bytes": len(BIG) + 1},
        {"size_bytes": len(BIG) - 1},
        {"size_bytes": -1},
    ):
        call = await files.begin("ann", BIG, **stated)
        await call.done_writing()
        assert await call.code() == StatusCode.INVALID_ARGUMENT, stated
    assert [await files.count(table) for table in ("file", "upload", "file_chunk")] == [0, 0, 0]


async def test_a_file_over_the_limit_is_refused_before_its_content_is_sent(files):
    call = await files.begin("ann", b"", size_bytes=DATABASE_LIMITS.file_bytes + 1)
    assert await call.code() == StatusCode.INVALID_ARGUMENT
    assert "1 GiB" in await call.details()


async def test_a_user_owns_a_file_only_after_sending_all_of_it(files):
    await files.upload("ann", b"secret")
    assert await files.missing("ann", sha(b"secret"), sha(b"new")) == [sha(b"new")]
    assert await files.missing("bob", sha(b"secret")) == [sha(b"secret")]

    await refusal(files.upload("bob", b"guess!", sha256=sha(b"secret")))
    assert await files.missing("bob", sha(b"secret")) == [sha(b"secret")]

    await files.upload("bob", b"secret")
    assert await files.missing("bob", sha(b"secret")) == []
    assert await files.count("file_chunk") == 1


async def test_asking_about_an_owned_file_keeps_it_from_retention(files):
    await files.upload("ann", b"old")
    await files.database.run("UPDATE file SET touched_at = now() - interval '9 days'")
    await files.missing("bob", sha(b"old"))
    assert await files.count("file WHERE touched_at < now() - interval '1 day'") == 1
    await files.missing("ann", sha(b"old"))
    assert await files.count("file WHERE touched_at < now() - interval '1 day'") == 0


async def test_racing_uploads_of_one_content_all_succeed_and_store_it_once(files):
    calls = [await files.begin(who, BIG, sent=CHUNK_BYTES) for who in ("ann", "bob")]
    calls.append(await files.begin("bot", BIG, sent=CHUNK_BYTES, attempt=ATTEMPT))
    await files.until_count("file_chunk", 3)
    await asyncio.gather(*(finish(call, BIG[CHUNK_BYTES:]) for call in calls))

    assert await files.missing("ann", sha(BIG)) == await files.missing("bob", sha(BIG)) == []
    assert await files.download("ann", BIG) == BIG
    assert [await files.count(table) for table in ("upload", "file_chunk")] == [1, 3]


async def test_a_stalled_upload_holds_no_transaction_and_leaves_nothing_once_cancelled(files):
    call = await files.begin("ann", BIG, sent=CHUNK_BYTES)
    await files.until_count("file_chunk", 1)
    in_transaction = "datname = current_database() AND state = 'idle in transaction'"
    assert await files.count(f"pg_stat_activity WHERE {in_transaction}") == 0
    call.cancel()
    await files.until_count("upload", 0)


async def test_a_silent_caller_is_given_up_on(files, monkeypatch):
    monkeypatch.setattr(service, "SILENCE_SECONDS", 0.2)
    call = await files.begin("ann", BIG, sent=CHUNK_BYTES)
    assert await call.code() == StatusCode.DEADLINE_EXCEEDED
    assert await files.count("upload") == 0


async def test_upkeep_deletes_only_the_uploads_that_stood_still(files):
    await files.upload("bot", b"kept", attempt=ATTEMPT)
    stale = await files.begin("ann", BIG, sent=CHUNK_BYTES)
    await files.until_count("file_chunk", 2)
    await files.database.run("UPDATE upload SET written_at = now() - interval '2 hours'")
    fresh = await files.begin("bob", BIG, sent=CHUNK_BYTES)
    await files.until_count("file_chunk", 3)

    await forget_leftovers(TaskStore(files.database))

    assert await files.count("file_chunk") == 2
    await stale.write(pb.UploadFileRequest(data=BIG[CHUNK_BYTES:]))
    assert await stale.code() == StatusCode.UNAVAILABLE
    await finish(fresh, BIG[CHUNK_BYTES:])
    assert await files.download("ann", b"kept") == b"kept"

    assert await files.count("collected_total") == 1
    await files.database.run("DELETE FROM task_to_run")
    await forget_leftovers(TaskStore(files.database))
    assert await files.count("collected_total") == 0


async def test_an_upload_is_sent_again_if_retention_takes_the_stored_copy_meanwhile(files):
    await files.upload("ann", BIG)
    await files.database.run("UPDATE file SET touched_at = 'epoch'")
    call = await files.begin("bob", BIG, sent=10)
    await files.until_count("file WHERE touched_at = 'epoch'", 0)
    await files.database.run("DELETE FROM file")
    assert await refusal(finish(call, BIG[10:])) == StatusCode.UNAVAILABLE
    assert await files.count("file_chunk") == await files.count("file_owner") == 0


async def test_a_download_needs_the_owner_an_admin_or_the_running_attempt(files):
    await files.upload("bot", b"result", attempt=ATTEMPT)
    token = ATTEMPT.attempt_token
    assert await files.download("admin", b"result") == b"result"
    assert await files.download("bot", b"result", attempt_token=token) == b"result"

    for code, who, more in (
        (StatusCode.PERMISSION_DENIED, "bob", {}),
        (StatusCode.PERMISSION_DENIED, "bob", {"attempt_token": token}),
        (StatusCode.NOT_FOUND, "bob", {"task_id": "2"}),
        (StatusCode.NOT_FOUND, "confined ann", {}),
        (StatusCode.FAILED_PRECONDITION, "bot", {}),
        (StatusCode.FAILED_PRECONDITION, "bot", {"attempt_token": "another"}),
        (StatusCode.FAILED_PRECONDITION, "bot", {"attempt_token": token, "task_id": "2"}),
    ):
        assert await refusal(files.download(who, b"result", **more)) == code, (who, more)


async def test_a_task_gives_no_access_to_a_file_that_is_not_its_own(files):
    await files.upload("bob", b"bob's")
    as_bot = files.download("bot", b"bob's", attempt_token=ATTEMPT.attempt_token)
    assert await refusal(as_bot) == StatusCode.NOT_FOUND
    assert await refusal(files.download("ann", b"bob's")) == StatusCode.NOT_FOUND


async def test_a_bot_stores_nothing_without_an_attempt_that_runs_to_the_end_of_the_upload(files):
    assert await (await files.begin("bot", b"x")).code() == StatusCode.INVALID_ARGUMENT

    call = await files.begin("bot", BIG, sent=CHUNK_BYTES, attempt=ATTEMPT)
    await files.until_count("file_chunk", 1)
    await files.run_attempt(2, "a later attempt")
    assert await refusal(finish(call, BIG[CHUNK_BYTES:])) == StatusCode.FAILED_PRECONDITION
    assert await files.count("task_file") == await files.count("upload") == 0


@pytest.mark.parametrize(
    "nearly_full",
    [f"files = {MAX_TASK_FILES - 1}", f"size_bytes = {DATABASE_LIMITS.task_bytes - 3}"],
)
async def test_what_an_attempt_collects_is_bounded_even_in_a_race(files, nearly_full):
    await files.upload("bot", b"first", attempt=ATTEMPT)
    await files.database.run(f"UPDATE collected_total SET {nearly_full}")
    racer = await files.begin("bot", b"two", sent=1, attempt=ATTEMPT)
    await files.until_count("upload", 2)

    await files.upload("bot", b"one", attempt=ATTEMPT)
    await files.upload("bot", b"one", attempt=ATTEMPT)
    assert await refusal(finish(racer, b"wo")) == StatusCode.INVALID_ARGUMENT
    at_once = await files.begin("bot", b"six", sent=0, attempt=ATTEMPT)
    assert await at_once.code() == StatusCode.INVALID_ARGUMENT
    assert await files.count("file") == await files.count("upload") == 2

    await files.run_attempt(2, "next")
    await files.upload("bot", b"two", attempt=AttemptRef(task_id="1", attempt_token="next"))
    assert await files.download("ann", b"two") == b"two"
