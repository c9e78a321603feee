"""Fetching one attempt's inputs, from the bot's cache or else from the service."""

import asyncio
import hashlib
import os
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import grpc
from google.protobuf.message import DecodeError

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.files.input_cache import InputCache
from slotwise.bot.files.input_tree import InputTree
from slotwise.bot.files.layout import LayoutError, lay_out
from slotwise.bot.retries import persist
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import SMALL_FILE_BYTES, in_transfers
from slotwise.common.scratch import sources_of
from slotwise.v1.files_pb2 import (
    CarriedFiles,
    DownloadFileRequest,
    DownloadFilesRequest,
    ListCarriedFilesRequest,
)
from slotwise.v1.task_pb2 import File, FileList

if TYPE_CHECKING:
    from slotwise.v1.files_pb2_grpc import FilesAsyncStub

Result = TypeVar("Result")

_TRANSFERS_AT_ONCE = 4


class InputDownload:
    """It waits out any outage. A lasting failure is a `LayoutError`, `InputError` or `OSError`."""

    def __init__(
        self,
        stub: "FilesAsyncStub",
        metadata: tuple[tuple[str, str], ...],
        turns: asyncio.Semaphore,
        cache: InputCache,
        attempt: ClaimedAttempt,
    ) -> None:
        self._stub = stub
        self._metadata = metadata
        self._turns = turns
        self._cache = cache
        self._attempt = attempt
        self._list_sha256 = ""

    async def into(self, folder: str) -> None:
        # No task's user can enter the folder until a keeper hands it over.
        os.mkdir(folder, 0o700)
        task = self._attempt.task
        entries: Sequence[File] = task.inputs
        if entries and entries[0].kind == File.LIST:
            entries = [*await self._read_list(entries[0].sha256), *entries[1:]]
        carried = await self._carried() if task.checkpoint or sources_of(task) else CarriedFiles()
        entries = await _in_thread(partial(lay_out, task, entries, carried))
        tree = await _in_thread(partial(InputTree, folder, entries, self._cache, task.user))
        transfers = in_transfers(tree.sizes.items())

        async def fetch_some() -> None:
            for hashes in transfers:
                async with self._turns:
                    await self._fetch(tree, hashes)

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_TRANSFERS_AT_ONCE):
                    group.create_task(fetch_some())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        await _in_thread(tree.make_links)

    async def _carried(self) -> CarriedFiles:
        async def read_pages() -> CarriedFiles:
            whole, request = CarriedFiles(), ListCarriedFilesRequest(attempt=self._attempt.ref())
            async for page in self._stub.ListCarriedFiles(request, metadata=self._metadata):
                whole.MergeFrom(page)
            return whole

        try:
            return await persist("ListCarriedFiles", read_pages)
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                raise LayoutError(error.details()) from None
            raise InputError(f"cannot list the files to fetch: {error.details()}") from None

    async def _read_list(self, sha256: str) -> Sequence[File]:
        async def download() -> bytes:
            return b"".join([piece async for piece in self._pieces(sha256)])

        try:
            data = await persist("DownloadFile", download)
            if hashlib.sha256(data).hexdigest() != sha256:
                raise InputError("the list of inputs does not match its hash")
            self._list_sha256 = sha256
            return FileList.FromString(data).files
        except (grpc.aio.AioRpcError, DecodeError) as error:
            raise InputError(f"cannot fetch the list of inputs: {_cause_of(error)}") from None

    async def _fetch(self, tree: InputTree, hashes: list[str]) -> None:
        try:
            if hashes := await _in_thread(partial(tree.restore, hashes)):
                if tree.sizes[hashes[0]] > SMALL_FILE_BYTES:
                    await persist("DownloadFile", partial(self._download_large, tree, hashes[0]))
                else:
                    await persist("DownloadFiles", partial(self._download_small, tree, hashes))
        except (grpc.aio.AioRpcError, InputError, OSError) as error:
            more = f" and {len(hashes) - 1:,} more" if len(hashes) > 1 else ""
            names = quoted(tree.name_of(hashes[0])) + more
            raise InputError(f"cannot fetch the input {names}: {_cause_of(error)}") from None

    async def _download_small(self, tree: InputTree, hashes: list[str]) -> None:
        request = DownloadFilesRequest(sha256s=hashes, **self._source())
        reply = await self._stub.DownloadFiles(request, metadata=self._metadata)
        await _in_thread(partial(tree.write_small, hashes, reply.files))

    async def _download_large(self, tree: InputTree, sha256: str) -> None:
        digest = hashlib.sha256()
        with tree.create(sha256) as file:
            async with aclosing(self._pieces(sha256)) as pieces:
                async for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
        await _in_thread(partial(tree.finish, sha256, digest.hexdigest()))

    async def _pieces(self, sha256: str) -> AsyncGenerator[bytes]:
        request = DownloadFileRequest(sha256=sha256, **self._source())
        call = self._stub.DownloadFile(request, metadata=self._metadata)
        try:
            async for chunk in call:
                yield chunk.data
        finally:
            call.cancel()

    def _source(self) -> dict[str, str]:
        return {
            "task_id": self._attempt.task_id,
            "attempt_token": self._attempt.token,
            "list_sha256": self._list_sha256,
        }


def _cause_of(error: Exception) -> object:
    return error.details() if isinstance(error, grpc.aio.AioRpcError) else error


async def _in_thread(work: Callable[[], Result]) -> Result:
    """If it is cancelled it lets the work end first, as the folder is about to be removed."""
    running = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        await asyncio.gather(running, return_exceptions=True)
        raise
