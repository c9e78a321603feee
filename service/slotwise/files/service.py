"""The Files service. Knowing a hash gives no access: every use goes through an owner or a task."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator

import grpc

from slotwise.common.files import MAX_FILE_BYTES, MAX_TASK_BYTES, MAX_TASK_FILES
from slotwise.common.ids import parse_task_id, task_number
from slotwise.db.database import Database, SqlConnection
from slotwise.files import content
from slotwise.files.content import Upload
from slotwise.server.errors import RefusedError, denied, invalid, not_found, reading
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Caller, Role
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.claims import member_of
from slotwise.tasks.transitions.late import find_awaited
from slotwise.v1 import files_pb2
from slotwise.v1.attempts_pb2 import AttemptRef

UPLOADS_AT_ONCE_PER_TOKEN = 32
"""Bounds memory. Further uploads wait their turn, and one token cannot take another's."""
SILENCE_SECONDS = 120

_SHA256 = re.compile(r"[0-9a-f]{64}")

# Touching them keeps them until the task that is about to name them has been stored. The locks are
# taken in order, so that two calls about the same files cannot deadlock.
_TOUCH_OWNED = """
    UPDATE file SET touched_at = now() WHERE sha256 = ANY(ARRAY(
        SELECT sha256 FROM file WHERE sha256 = ANY(ARRAY(
            SELECT sha256 FROM file_owner WHERE sha256 = ANY(%s::text[]) AND user_name = %s))
        ORDER BY sha256 FOR NO KEY UPDATE))
    RETURNING sha256
"""
_ADD_OWNER = "INSERT INTO file_owner (sha256, user_name) VALUES (%s, %s) ON CONFLICT DO NOTHING"
_ADD_TO_TASK = (
    "INSERT INTO task_file (task_id, sha256) VALUES (%s, %s) ON CONFLICT DO NOTHING RETURNING 1"
)
_ADD_TO_TOTAL = """
    INSERT INTO collected_total AS total (key, attempt, files, size_bytes) VALUES (%s, %s, 1, %s)
    ON CONFLICT (key, attempt) DO UPDATE
    SET files = total.files + 1, size_bytes = total.size_bytes + excluded.size_bytes
    RETURNING files, size_bytes
"""
_TOTAL_WITH = """
    SELECT files + 1, size_bytes + %s FROM collected_total WHERE key = %s AND attempt = %s
    AND NOT EXISTS (SELECT FROM task_file WHERE task_id = %s AND sha256 = %s)
"""


class FilesService:
    def __init__(self, database: Database, store: TaskStore) -> None:
        self._database = database
        self._store = store
        self._turns: defaultdict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(UPLOADS_AT_ONCE_PER_TOKEN)
        )

    @allow(Role.USER)
    async def find_missing_files(
        self, request: files_pb2.FindMissingFilesRequest, call: Call
    ) -> files_pb2.FindMissingFilesResponse:
        if len(request.sha256s) > MAX_TASK_FILES:
            raise invalid("sha256s", f"at most {MAX_TASK_FILES:,} are allowed in one call")
        hashes = [_checked_hash("sha256s", one) for one in dict.fromkeys(request.sha256s)]
        rows = await self._database.rows(_TOUCH_OWNED, hashes, call.caller.name)
        owned = {sha256 for (sha256,) in rows}
        return files_pb2.FindMissingFilesResponse(sha256s=[h for h in hashes if h not in owned])

    @allow(Role.USER, Role.BOT)
    async def upload_file(
        self, requests: AsyncIterator[files_pb2.UploadFileRequest], call: Call
    ) -> files_pb2.UploadFileResponse:
        async with self._turns[call.caller.token_id]:
            first = await _next_message(requests) or files_pb2.UploadFileRequest()
            upload = Upload(self._database, _checked_hash("sha256", first.sha256), first.size_bytes)
            if not 0 <= upload.size_bytes <= MAX_FILE_BYTES:
                raise invalid("size_bytes", f"a file may have up to {MAX_FILE_BYTES >> 30} GiB")
            try:
                if _acts_as_bot(call.caller, first.HasField("attempt")):
                    await self._collect(upload, first.attempt, _pieces(first, requests))
                else:
                    await self._take_input(upload, call.caller, _pieces(first, requests))
            finally:
                await asyncio.shield(upload.close())
        return files_pb2.UploadFileResponse()

    @allow(Role.USER, Role.BOT)
    async def download_file(
        self, request: files_pb2.DownloadFileRequest, call: Call
    ) -> AsyncIterator[files_pb2.FileChunk]:
        sha256, key = _checked_hash("sha256", request.sha256), _key("task_id", request.task_id)
        if _acts_as_bot(call.caller, bool(request.attempt_token)):
            await self._running_attempt(key, request.attempt_token)
        else:
            await self._check_owner(task_number(key), call.caller)
        if not await self._database.rows(
            "SELECT FROM task_file WHERE task_id = %s AND sha256 = %s", task_number(key), sha256
        ):
            raise not_found("sha256", f"task {request.task_id} has no such file")
        async for data in content.read(self._database, sha256, call.caller.name):
            yield files_pb2.FileChunk(data=data)

    async def _take_input(
        self, upload: Upload, owner: Caller, pieces: AsyncIterator[bytes]
    ) -> None:
        await upload.receive(pieces)
        async with self._database.transaction() as session:
            await upload.publish(session)
            await session.run(_ADD_OWNER, upload.sha256, owner.name)

    async def _collect(self, upload: Upload, ref: AttemptRef, pieces: AsyncIterator[bytes]) -> None:
        key = _key("attempt.task_id", ref.task_id)
        attempt = await self._collecting_attempt(key, ref)
        for total in await self._database.rows(
            _TOTAL_WITH, upload.size_bytes, key, attempt, task_number(key), upload.sha256
        ):
            _check_total(*total)
        await upload.receive(pieces)
        # A long upload can outlast its attempt.
        await self._collecting_attempt(key, ref)
        async with self._database.transaction() as session:
            await upload.publish(session)
            await _add_to_task(session, upload, key, attempt)

    async def _collecting_attempt(self, key: int, ref: AttemptRef) -> int:
        try:
            return await self._running_attempt(key, ref.attempt_token)
        except RefusedError:
            if not ref.even_if_late:
                raise
        return (await find_awaited(self._database, key, ref.attempt_token)).attempt.number

    async def _running_attempt(self, key: int, attempt_token: str) -> int:
        """Its number."""
        row = (await self._store.read([key])).get(key)
        member_of(row, attempt_token)
        assert row
        return row.attempts

    async def _check_owner(self, number: int, caller: Caller) -> None:
        rows = await self._database.rows(
            "SELECT user_name, namespace FROM task WHERE id = %s", number
        )
        if not rows or not caller.sees(rows[0][1]):
            raise not_found("task_id", f"there is no task {number}")
        if not caller.owns(rows[0][0]):
            raise denied(f"only {rows[0][0]} or an admin may fetch the files of task {number}")


def _acts_as_bot(caller: Caller, names_attempt: bool) -> bool:
    """A bot may also hold an admin's token."""
    return caller.role is Role.BOT or (caller.role is Role.ADMIN and names_attempt)


async def _add_to_task(session: SqlConnection, upload: Upload, key: int, attempt: int) -> None:
    """A file that the task already has takes no more room, so a repeat is not counted."""
    if await session.rows(_ADD_TO_TASK, task_number(key), upload.sha256):
        (total,) = await session.rows(_ADD_TO_TOTAL, key, attempt, upload.size_bytes)
        _check_total(*total)


def _check_total(files: int, size_bytes: int) -> None:
    if files > MAX_TASK_FILES or size_bytes > MAX_TASK_BYTES:
        limits = f"{MAX_TASK_FILES:,} files and {MAX_TASK_BYTES >> 30} GiB"
        raise invalid("size_bytes", f"an attempt may collect up to {limits}")


def _checked_hash(field: str, sha256: str) -> str:
    if not _SHA256.fullmatch(sha256):
        raise invalid(field, "a hash is 64 lower-case hex digits")
    return sha256


def _key(field: str, task_id: str) -> int:
    with reading(field):
        return parse_task_id(task_id)


async def _next_message(
    requests: AsyncIterator[files_pb2.UploadFileRequest],
) -> files_pb2.UploadFileRequest | None:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await anext(requests, None)
    except TimeoutError:
        message = f"nothing came for {SILENCE_SECONDS} s"
        raise RefusedError(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None


async def _pieces(
    first: files_pb2.UploadFileRequest, rest: AsyncIterator[files_pb2.UploadFileRequest]
) -> AsyncIterator[bytes]:
    message: files_pb2.UploadFileRequest | None = first
    while message is not None:
        yield message.data
        message = await _next_message(rest)
