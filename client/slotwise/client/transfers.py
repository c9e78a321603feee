"""Downloading results, and making many transfers at once."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, TypeVar

import grpc

from slotwise.client.calls import Calls
from slotwise.client.retries import CallBackoff
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import (
    SMALL_FILE_BYTES,
    hash_file,
    in_transfers,
    relative_path,
    write_under,
)
from slotwise.common.scratch import by_folder
from slotwise.v1 import files_pb2 as pb
from slotwise.v1.files_pb2_grpc import FilesStub
from slotwise.v1.task_pb2 import File

Item = TypeVar("Item")
_Place = tuple[Path, File]
"""A file, and the folder that its path starts from."""

_TRANSFERS_AT_ONCE = 4


async def download_files(
    calls: Calls, task_id: str, files: Sequence[File], folder: Path, overwrite: bool
) -> list[Path]:
    stub = FilesStub(calls.channel)
    places = [(folder / name, file) for name, some in by_folder(files).items() for file in some]

    needed: dict[str, list[_Place]] = {}
    for place in await asyncio.to_thread(_not_yet_there, places, overwrite):
        needed.setdefault(place[1].sha256, []).append(place)

    def write_batch(reply: pb.DownloadFilesResponse) -> None:
        for content in reply.files:
            for place in needed[content.sha256]:
                with _open(place) as target:
                    target.write(content.data)

    async def download(hashes: list[str]) -> None:
        if sizes[hashes[0]] <= SMALL_FILE_BYTES:
            batch = pb.DownloadFilesRequest(sha256s=hashes, task_id=task_id)
            reply = await stub.DownloadFiles(batch, metadata=calls.metadata)
            await asyncio.to_thread(write_batch, reply)
            return
        request = pb.DownloadFileRequest(sha256=hashes[0], task_id=task_id)
        for place in needed[hashes[0]]:
            with _open(place) as target:
                async for chunk in stub.DownloadFile(request, metadata=calls.metadata):
                    target.write(chunk.data)

    sizes = {sha256: same[0][1].size_bytes for sha256, same in needed.items()}
    await transfer_each(calls, download, in_transfers(sizes.items()))
    return [top / file.path for top, file in places]


def _open(place: _Place) -> AbstractContextManager[BinaryIO]:
    top, file = place
    top.mkdir(parents=True, exist_ok=True)
    return write_under(top, file.path, file.sha256, executable=file.executable)


def _not_yet_there(places: list[_Place], overwrite: bool) -> list[_Place]:
    needed = []
    for folder, file in places:
        path = folder / relative_path(file.path)
        if path.is_file():
            with path.open("rb") as existing:
                if hash_file(existing)[0] == file.sha256:
                    continue
        if path.exists() and not overwrite:
            raise InputError(
                f"{quoted(path, 200)} exists and differs; fetch to another folder, or --overwrite"
            )
        needed.append((folder, file))
    return needed


async def transfer_each(
    calls: Calls, transfer: Callable[[Item], Awaitable[None]], items: Iterable[Item]
) -> None:
    remaining = iter(items)

    async def work() -> None:
        for item in remaining:
            backoff = CallBackoff(calls.policy)
            while True:
                try:
                    await transfer(item)
                    break
                except grpc.RpcError as error:
                    await asyncio.sleep(backoff.delay_after(error))

    try:
        async with asyncio.TaskGroup() as group:
            for _ in range(_TRANSFERS_AT_ONCE):
                group.create_task(work())
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
