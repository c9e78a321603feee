"""The Files service. Knowing a hash gives no access: every use goes through an owner or a task."""

import asyncio
import re
from collections import defaultdict
from collections.abc import AsyncIterator

import grpc

from slotwise.common.files import MAX_FILE_BYTES, MAX_TASK_FILES
from slotwise.common.ids import parse_task_id, task_number
from slotwise.db.database import Database
from slotwise.server.errors import RefusedError, denied, invalid, not_found, reading
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Caller, Role
from slotwise.tasks.files import Upload, read_file
from slotwise.tasks.store import files
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.transitions.claims import member_of
from slotwise.tasks.transitions.late import find_unreported
from slotwise.v1 import files_pb2
from slotwise.v1.attempts_pb2 import AttemptRef

UPLOADS_AT_ONCE_PER_TOKEN = 32
"""This bounds memory. A token's further uploads wait, and hold up no other token's."""
SILENCE_SECONDS = 120

_SHA256 = re.compile(r"[0-9a-f]{64}")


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
        owned = set(
            await self._database.fetch(files.TOUCH_OWNED, hashes=hashes, user=call.caller.name)
        )
        return files_pb2.FindMissingFilesResponse(sha256s=[h for h in hashes if h not in owned])

    @allow(Role.USER, Role.BOT)
    async def upload_file(
        self, requests: AsyncIterator[files_pb2.UploadFileRequest], call: Call
    ) -> files_pb2.UploadFileResponse:
        async with self._turns[call.caller.token_id]:
            first = await _next_message(requests) or files_pb2.UploadFileRequest()
            upload = Upload(self._store, _checked_hash("sha256", first.sha256), first.size_bytes)
            if not 0 <= upload.size_bytes <= MAX_FILE_BYTES:
                raise invalid("size_bytes", f"a file may have up to {MAX_FILE_BYTES >> 30} GiB")
            try:
                if _acts_as_bot(call.caller, first.HasField("attempt")):
                    await self._collect(upload, first.attempt, _pieces(first, requests))
                else:
                    await upload.receive(_pieces(first, requests))
                    await upload.give_to_user(call.caller.name)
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
        sizes = await self._database.fetch(files.SIZE, task_id=task_number(key), sha256=sha256)
        if not sizes:
            raise not_found("sha256", f"task {request.task_id} has no such file")
        async for data in read_file(self._store, sha256, sizes[0], call.caller.name):
            yield files_pb2.FileChunk(data=data)

    async def _collect(self, upload: Upload, ref: AttemptRef, pieces: AsyncIterator[bytes]) -> None:
        key = _key("attempt.task_id", ref.task_id)
        attempt = await self._collecting_attempt(key, ref)
        await upload.check_room(key, attempt)
        await upload.receive(pieces)
        # A long upload can outlast its attempt.
        await self._collecting_attempt(key, ref)
        await upload.give_to_attempt(key, attempt)

    async def _collecting_attempt(self, key: int, ref: AttemptRef) -> int:
        try:
            return await self._running_attempt(key, ref.attempt_token)
        except RefusedError:
            if not ref.even_if_late:
                raise
        attempt, _, _ = await find_unreported(self._database, key, ref.attempt_token)
        return attempt.number

    async def _running_attempt(self, key: int, attempt_token: str) -> int:
        """The number of the running attempt that has this token. Any other is refused."""
        row = (await self._store.read([key])).get(key)
        member_of(row, attempt_token)
        assert row
        return row.attempts

    async def _check_owner(self, number: int, caller: Caller) -> None:
        found = await self._database.fetch(files.TASK_OWNER, task_id=number)
        if not found or not caller.sees(found[0].namespace):
            raise not_found("task_id", f"there is no task {number}")
        if not caller.owns(owner := found[0].user_name):
            raise denied(f"only {owner} or an admin may fetch the files of task {number}")


def _acts_as_bot(caller: Caller, names_attempt: bool) -> bool:
    """Whether the call is a bot's. A bot may hold an admin's token."""
    return caller.role is Role.BOT or (caller.role is Role.ADMIN and names_attempt)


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
