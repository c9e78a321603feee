"""The Files service. Knowing a hash gives no access: every use goes through an owner or a task."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence

import grpc

from slotwise.api.heavy import heavy
from slotwise.common.files import BATCH_FILES, MAX_TASK_FILES, is_sha256
from slotwise.common.ids import parse_task_id, task_number
from slotwise.db.bulk import integers
from slotwise.server.checks import check_batch
from slotwise.server.errors import RefusedError, invalid, reading
from slotwise.server.rpc import Call, allow
from slotwise.server.tokens import Caller, Role
from slotwise.server.turns import turn
from slotwise.tasks.files import access, carried, downloads
from slotwise.tasks.files.inputs import add_list
from slotwise.tasks.files.uploads import BatchUpload, StreamedUpload, Upload, find_missing
from slotwise.tasks.store import files
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1 import files_pb2 as pb

UPLOADS_AT_ONCE_PER_TOKEN = 32
"""This bounds memory. A token's further uploads wait, and hold up no other token's."""
SILENCE_SECONDS = 120

_FEW_FILES = 20


class FilesService:
    def __init__(self, store: TaskStore) -> None:
        self._store = store
        self._turns: defaultdict[int, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(UPLOADS_AT_ONCE_PER_TOKEN)
        )

    @allow(Role.USER)
    async def find_missing_files(
        self, request: pb.FindMissingFilesRequest, call: Call
    ) -> pb.FindMissingFilesResponse:
        hashes = _checked_hashes(request.sha256s, MAX_TASK_FILES)
        limits = self._store.blobs.limits
        return pb.FindMissingFilesResponse(
            sha256s=await find_missing(self._store, hashes, call.caller.name),
            max_file_bytes=limits.file_bytes,
            max_task_bytes=limits.task_bytes,
        )

    @allow(Role.USER, Role.BOT)
    async def upload_file(
        self, requests: AsyncIterator[pb.UploadFileRequest], call: Call
    ) -> pb.UploadFileResponse:
        async with self._turns[call.caller.token_id]:
            first = await _next_message(requests) or pb.UploadFileRequest()
            sha256 = _checked_hash("sha256", first.sha256)
            upload = StreamedUpload(self._store, sha256, first.size_bytes, _pieces(first, requests))
            try:
                await _give(upload, first, call.caller)
            finally:
                await upload.close()
        return pb.UploadFileResponse()

    @allow(Role.USER, Role.BOT)
    async def upload_files(
        self, request: pb.UploadFilesRequest, call: Call
    ) -> pb.UploadFileResponse:
        await _give(BatchUpload(self._store, request.files), request, call.caller)
        return pb.UploadFileResponse()

    @allow(Role.USER)
    @heavy
    async def add_file_list(
        self, request: pb.AddFileListRequest, call: Call
    ) -> pb.AddFileListResponse:
        await add_list(self._store, _checked_hash("sha256", request.sha256), call.caller.name)
        return pb.AddFileListResponse()

    @allow(Role.USER, Role.BOT)
    async def download_file(
        self, request: pb.DownloadFileRequest, call: Call
    ) -> AsyncIterator[pb.FileChunk]:
        sha256 = _checked_hash("sha256", request.sha256)
        sizes = await self._readable(request, [sha256], call.caller)
        async for data in downloads.read_file(self._store, sha256, sizes[sha256], call.caller.name):
            yield pb.FileChunk(data=data)

    @allow(Role.USER, Role.BOT)
    async def download_files(
        self, request: pb.DownloadFilesRequest, call: Call
    ) -> pb.DownloadFilesResponse:
        hashes = _checked_hashes(request.sha256s, BATCH_FILES)
        async with turn(call.caller.name, heavy=len(hashes) > _FEW_FILES):
            sizes = await self._readable(request, hashes, call.caller)
            contents = await downloads.read_small_files(self._store, sizes)
        return pb.DownloadFilesResponse(
            files=(pb.FileContent(sha256=sha256, data=contents[sha256]) for sha256 in hashes)
        )

    @allow(Role.BOT)
    def list_carried_files(
        self, request: pb.ListCarriedFilesRequest, call: Call
    ) -> AsyncIterator[pb.CarriedFiles]:
        key = _key("attempt.task_id", request.attempt.task_id)
        return carried.list_carried(self._store, key, request.attempt.attempt_token)

    @allow(Role.BOT)
    async def save_checkpoint(
        self, request: pb.SaveCheckpointRequest, call: Call
    ) -> pb.SaveCheckpointResponse:
        key = _key("attempt.task_id", request.attempt.task_id)
        await carried.save_checkpoint(self._store, key, request.attempt, request.files)
        return pb.SaveCheckpointResponse()

    @allow(Role.BOT)
    async def find_deleted_tasks(
        self, request: pb.FindDeletedTasksRequest, call: Call
    ) -> pb.FindDeletedTasksResponse:
        check_batch("task_ids", request.task_ids)
        numbers = {one: task_number(_key("task_ids", one)) for one in request.task_ids}
        ids = integers(numbers.values())
        existing = set(await self._store.database.fetch(files.EXISTING_TASKS, ids=ids))
        return pb.FindDeletedTasksResponse(
            task_ids=[one for one, number in numbers.items() if number not in existing]
        )

    async def _readable(
        self,
        request: pb.DownloadFileRequest | pb.DownloadFilesRequest,
        hashes: Sequence[str],
        caller: Caller,
    ) -> dict[str, int]:
        """The sizes of the files, if the caller may read them."""
        key = _key("task_id", request.task_id)
        list_sha256 = request.list_sha256 and _checked_hash("list_sha256", request.list_sha256)
        if _acts_as_bot(caller, bool(request.attempt_token)):
            await access.running_member(self._store, key, request.attempt_token)
        else:
            await access.check_owner(self._store, key, caller)
        return await downloads.sizes_in_task(self._store, key, hashes, list_sha256)


async def _give(
    upload: Upload, request: pb.UploadFileRequest | pb.UploadFilesRequest, caller: Caller
) -> None:
    if _acts_as_bot(caller, request.HasField("attempt")):
        key = _key("attempt.task_id", request.attempt.task_id)
        await upload.give_to_attempt(key, request.attempt)
    else:
        await upload.give_to_user(caller.name)


def _acts_as_bot(caller: Caller, names_attempt: bool) -> bool:
    """Whether the call is a bot's. A bot may hold an admin's token."""
    return caller.role is Role.BOT or (caller.role is Role.ADMIN and names_attempt)


def _checked_hash(field: str, sha256: str) -> str:
    if not is_sha256(sha256):
        raise invalid(field, "a hash is 64 lower-case hex digits")
    return sha256


def _checked_hashes(hashes: Sequence[str], most: int) -> list[str]:
    if len(hashes) > most:
        raise invalid("sha256s", f"at most {most:,} are allowed in one call")
    return [_checked_hash("sha256s", one) for one in dict.fromkeys(hashes)]


def _key(field: str, task_id: str) -> int:
    with reading(field):
        return parse_task_id(task_id)


async def _next_message(
    requests: AsyncIterator[pb.UploadFileRequest],
) -> pb.UploadFileRequest | None:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await anext(requests, None)
    except TimeoutError:
        message = f"nothing came for {SILENCE_SECONDS} s"
        raise RefusedError(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None


async def _pieces(
    first: pb.UploadFileRequest, rest: AsyncIterator[pb.UploadFileRequest]
) -> AsyncIterator[bytes]:
    message: pb.UploadFileRequest | None = first
    while message is not None:
        yield message.data
        message = await _next_message(rest)
