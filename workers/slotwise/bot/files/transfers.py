"""Moving a task's files between the service and this host."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from functools import partial

import grpc

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.files.input_cache import InputCache
from slotwise.bot.files.input_download import InputDownload
from slotwise.bot.keeper import wire
from slotwise.bot.keeper_control.handle import KeeperDiedError, KeeperHandle
from slotwise.bot.retries import persist
from slotwise.common.channels import bearer
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import CHUNK_BYTES, SMALL_FILE_BYTES, in_transfers
from slotwise.v1.files_pb2 import SaveCheckpointRequest, UploadFileRequest, UploadFilesRequest
from slotwise.v1.files_pb2_grpc import FilesStub
from slotwise.v1.task_pb2 import Attempt, File

_MAX_FAILURES = 5


class TransferError(Exception):
    pass


class FileTransfers:
    """Downloads and uploads wait out any outage. A lasting failure is a `TransferError`."""

    def __init__(
        self, channel: grpc.aio.Channel, token: str, downloads: asyncio.Semaphore, cache: InputCache
    ) -> None:
        self._stub = FilesStub(channel)
        self._metadata = bearer(token)
        self._download_for = partial(InputDownload, self._stub, self._metadata, downloads, cache)

    async def fetch_inputs(self, attempt: ClaimedAttempt, folder: str) -> None:
        """Puts the inputs in a new folder, and gives up if the attempt is stopped."""
        download = asyncio.create_task(self._download_for(attempt).into(folder))
        attempt.on_stop = lambda _: download.cancel()
        await asyncio.wait([download])
        try:
            if not download.cancelled():
                download.result()
        except InputError as error:
            raise TransferError(str(error)) from None

    async def store_collected(
        self,
        attempt: ClaimedAttempt,
        keeper: KeeperHandle,
        user: wire.User,
        ended: wire.CommandEnded,
        result: Attempt,
    ) -> None:
        """Uploads the collected files and lists them in the result, which fails if one is lost."""
        files = [File(**fields) for fields in ended.collected]
        sources = _sources(files, user, ended)
        stored: set[str] = set()
        failures: list[str] = []
        transfers = deque(in_transfers((key, one.size_bytes) for key, one in sources.items()))
        while transfers and len(failures) < _MAX_FAILURES:
            hashes = transfers.popleft()
            try:
                await self._store(attempt, keeper, {one: sources[one] for one in hashes})
                stored.update(hashes)
            except TransferError as error:
                if len(hashes) > 1:
                    # So that one bad file loses no other.
                    transfers.extendleft([one] for one in reversed(hashes))
                else:
                    failures.append(str(error))
        result.collected.extend(file for file in files if file.sha256 in stored)
        if failures:
            result.message = "; ".join(filter(None, (result.message, *failures)))
            if result.state == Attempt.SUCCEEDED:
                result.state = Attempt.FAILED

    async def save_checkpoint(
        self,
        attempt: ClaimedAttempt,
        keeper: KeeperHandle,
        user: wire.User,
        ended: wire.CommandEnded,
    ) -> None:
        """Uploads the checkpoint, and only then has it replace the one before."""
        files = [File(**fields) for fields in ended.checkpoint]
        sources = _sources(files, user, ended)
        for hashes in in_transfers((key, one.size_bytes) for key, one in sources.items()):
            await self._store(attempt, keeper, {one: sources[one] for one in hashes})
        request = SaveCheckpointRequest(attempt=attempt.ref(), files=files)
        try:
            save = partial(self._stub.SaveCheckpoint, request, metadata=self._metadata)
            await persist("SaveCheckpoint", save)
        except grpc.aio.AioRpcError as error:
            raise TransferError(str(error.details()).removeprefix("files: ")) from None

    async def _store(
        self, attempt: ClaimedAttempt, keeper: KeeperHandle, sources: dict[str, wire.ReadFile]
    ) -> None:
        """Uploads one large file, or a batch of small ones."""
        sha256, first = next(iter(sources.items()))
        try:
            if first.size_bytes > SMALL_FILE_BYTES:
                call = partial(
                    self._upload, attempt, sha256, keeper, first, attempt.delivered_bytes
                )
                await persist("UploadFile", call)
                return
            batch = UploadFilesRequest(attempt=attempt.ref())
            for sha256, source in sources.items():
                batch.files.add(sha256=sha256, data=await _read(keeper, source))
            send = partial(self._stub.UploadFiles, batch, metadata=self._metadata)
            await persist("UploadFiles", send)
            attempt.delivered_bytes += batch.ByteSize()
        except grpc.aio.AioRpcError as error:
            raise TransferError(f"cannot store {quoted(first.path)}: {error.details()}") from None
        except KeeperDiedError:
            cause = "the process reading it was killed"
            raise TransferError(f"cannot store {quoted(first.path)}: {cause}") from None

    async def _upload(
        self,
        attempt: ClaimedAttempt,
        sha256: str,
        keeper: KeeperHandle,
        source: wire.ReadFile,
        delivered_bytes: int,
    ) -> None:
        call = self._stub.UploadFile(metadata=self._metadata)
        try:
            async for request in _upload_requests(attempt, sha256, keeper, source):
                await call.write(request)
                # A try that gets no further than the one before it is no progress.
                delivered_bytes += len(request.data) or 1
                attempt.delivered_bytes = max(attempt.delivered_bytes, delivered_bytes)
            await call.done_writing()
        except asyncio.InvalidStateError:
            pass  # The server has answered already.
        except BaseException:
            call.cancel()
            raise
        await call


def _sources(
    files: list[File], user: wire.User, ended: wire.CommandEnded
) -> dict[str, wire.ReadFile]:
    return {
        one.sha256: wire.ReadFile(user, one.path, ended.real_paths[one.path], 0, one.size_bytes)
        for one in files
        if one.sha256
    }


async def _upload_requests(
    attempt: ClaimedAttempt, sha256: str, keeper: KeeperHandle, source: wire.ReadFile
) -> AsyncIterator[UploadFileRequest]:
    request = UploadFileRequest(sha256=sha256, size_bytes=source.size_bytes, attempt=attempt.ref())
    for offset in range(0, source.size_bytes, CHUNK_BYTES):
        size_bytes = min(CHUNK_BYTES, source.size_bytes - offset)
        request.data = await _read(keeper, source._replace(offset=offset, size_bytes=size_bytes))
        yield request
        request = UploadFileRequest()


async def _read(keeper: KeeperHandle, source: wire.ReadFile) -> bytes:
    piece: wire.FileData = await keeper.ask(source)
    if piece.error:
        raise TransferError(piece.error)
    return piece.data
