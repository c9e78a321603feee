"""Moving a task's files between the service and this host."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import grpc

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.keeper import wire
from slotwise.bot.keeper_control.handle import KeeperDiedError, KeeperHandle
from slotwise.bot.retries import persist
from slotwise.common.channels import bearer
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import CHUNK_BYTES, write_under
from slotwise.v1.files_pb2 import DownloadFileRequest, UploadFileRequest
from slotwise.v1.files_pb2_grpc import FilesStub
from slotwise.v1.task_pb2 import Attempt, File

_PARALLEL_FILES = 4


class TransferError(Exception):
    pass


class FileTransfers:
    """Downloads and uploads wait out any outage. A lasting failure is a `TransferError`."""

    def __init__(self, channel: grpc.aio.Channel, token: str, downloads: asyncio.Semaphore) -> None:
        self._downloads = downloads
        self._stub = FilesStub(channel)
        self._metadata = bearer(token)

    async def fetch_inputs(self, attempt: ClaimedAttempt, folder: str) -> None:
        """Downloads the inputs into a new folder, and gives up if the attempt is stopped."""
        download = asyncio.create_task(self._download_inputs(attempt, folder))
        attempt.on_stop = lambda _: download.cancel()
        await asyncio.wait([download])
        if not download.cancelled():
            download.result()

    async def _download_inputs(self, attempt: ClaimedAttempt, folder: str) -> None:
        # No task's user can enter the folder until a keeper hands it over.
        os.mkdir(folder, 0o700)
        waiting = iter(attempt.task.inputs)

        async def download_some() -> None:
            for file in waiting:
                try:
                    async with self._downloads:
                        download = partial(self._download, attempt, file, Path(folder))
                        await persist("DownloadFile", download)
                except (grpc.aio.AioRpcError, InputError, OSError) as error:
                    raise _failure("fetch the input", file, error) from None

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_PARALLEL_FILES):
                    group.create_task(download_some())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def store_collected(
        self,
        attempt: ClaimedAttempt,
        keeper: KeeperHandle,
        user: wire.User,
        ended: wire.CommandEnded,
        result: Attempt,
    ) -> None:
        """Uploads the collected files and lists them in the result, which fails if one is lost."""
        stored = set()
        for fields in ended.collected:
            file = File(**fields)
            source = wire.ReadFile(user, file.path, ended.real_paths[file.path], 0, 0)
            try:
                if file.sha256 not in stored:
                    await self._store(attempt, file, keeper, source)
            except TransferError as error:
                result.message = "; ".join(filter(None, (result.message, str(error))))
                if result.state == Attempt.SUCCEEDED:
                    result.state = Attempt.FAILED
                return
            stored.add(file.sha256)
            result.collected.append(file)

    async def _store(
        self, attempt: ClaimedAttempt, file: File, keeper: KeeperHandle, source: wire.ReadFile
    ) -> None:
        call = partial(self._upload, attempt, file, keeper, source, attempt.delivered_bytes)
        try:
            await persist("UploadFile", call)
        except grpc.aio.AioRpcError as error:
            raise _failure("store", file, error) from None
        except KeeperDiedError:
            raise _failure("store", file, OSError("the process reading it was killed")) from None

    async def _download(self, attempt: ClaimedAttempt, file: File, folder: Path) -> None:
        request = DownloadFileRequest(
            sha256=file.sha256, task_id=attempt.task_id, attempt_token=attempt.token
        )
        call = self._stub.DownloadFile(request, metadata=self._metadata)
        try:
            with ExitStack() as stack:
                target = stack.enter_context(
                    write_under(folder, file.path, file.sha256, executable=file.executable)
                )
                async for chunk in call:
                    target.write(chunk.data)
                # Closing checks the hash, which for a big file would hold up every other task.
                await asyncio.to_thread(stack.pop_all().close)
        finally:
            call.cancel()

    async def _upload(
        self,
        attempt: ClaimedAttempt,
        file: File,
        keeper: KeeperHandle,
        source: wire.ReadFile,
        delivered_bytes: int,
    ) -> None:
        call = self._stub.UploadFile(metadata=self._metadata)
        try:
            async for request in _upload_requests(attempt, file, keeper, source):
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


async def _upload_requests(
    attempt: ClaimedAttempt, file: File, keeper: KeeperHandle, source: wire.ReadFile
) -> AsyncIterator[UploadFileRequest]:
    request = UploadFileRequest(
        sha256=file.sha256, size_bytes=file.size_bytes, attempt=attempt.ref()
    )
    for offset in range(0, max(file.size_bytes, 1), CHUNK_BYTES):
        size_bytes = min(CHUNK_BYTES, file.size_bytes - offset)
        piece: wire.FileData = await keeper.ask(
            source._replace(offset=offset, size_bytes=size_bytes)
        )
        if piece.error:
            raise TransferError(piece.error)
        request.data = piece.data
        yield request
        request = UploadFileRequest()


def _failure(action: str, file: File, error: Exception) -> TransferError:
    cause = error.details() if isinstance(error, grpc.aio.AioRpcError) else error
    return TransferError(f"cannot {action} {quoted(file.path)}: {cause}")
