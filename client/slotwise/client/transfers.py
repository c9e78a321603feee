"""Uploading inputs and downloading results."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

import grpc

from slotwise.client.calls import Calls
from slotwise.client.inputs import InputFinder
from slotwise.client.retries import CallBackoff
from slotwise.client.specs import PathLike
from slotwise.client.tasks import by_folder
from slotwise.common.errors import InputError, quoted
from slotwise.common.files import (
    CHUNK_BYTES,
    MAX_TASK_FILES,
    hash_file,
    relative_path,
    write_under,
)
from slotwise.v1 import files_pb2 as pb
from slotwise.v1.files_pb2_grpc import FilesStub
from slotwise.v1.task_pb2 import File, Task

Item = TypeVar("Item")

_TRANSFERS_AT_ONCE = 4


async def attach_inputs(
    calls: Calls, wanted: Sequence[tuple[Task, PathLike | Sequence[PathLike]]]
) -> None:
    """Fills in each task's `inputs`, and uploads the content that the server lacks."""
    finder = InputFinder()
    found = await asyncio.to_thread(lambda: [finder.find(paths) for _, paths in wanted])
    for (task, _), files in zip(wanted, found, strict=True):
        task.inputs.extend(files)
    stub = FilesStub(calls.channel)

    async def upload(sha256: str) -> None:
        await stub.UploadFile(_chunks(sha256, *finder.sources[sha256]), metadata=calls.metadata)

    hashes = list(finder.sources)
    for start in range(0, len(hashes), MAX_TASK_FILES):
        request = pb.FindMissingFilesRequest(sha256s=hashes[start : start + MAX_TASK_FILES])
        missing = await calls.unary(stub.FindMissingFiles, request)
        await _transfer_each(calls, upload, missing.sha256s)


async def _chunks(sha256: str, path: Path, size_bytes: int) -> AsyncIterator[pb.UploadFileRequest]:
    with path.open("rb") as file:
        data = await asyncio.to_thread(file.read, CHUNK_BYTES)
        yield pb.UploadFileRequest(sha256=sha256, size_bytes=size_bytes, data=data)
        while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
            yield pb.UploadFileRequest(data=data)


async def download_files(
    calls: Calls, task_id: str, files: Sequence[File], folder: Path, overwrite: bool
) -> list[Path]:
    stub = FilesStub(calls.channel)
    places = [(folder / name, file) for name, some in by_folder(files).items() for file in some]

    async def download(place: tuple[Path, File]) -> None:
        top, file = place
        top.mkdir(parents=True, exist_ok=True)
        request = pb.DownloadFileRequest(sha256=file.sha256, task_id=task_id)
        with write_under(top, file.path, file.sha256, executable=file.executable) as target:
            async for chunk in stub.DownloadFile(request, metadata=calls.metadata):
                target.write(chunk.data)

    await _transfer_each(
        calls, download, await asyncio.to_thread(_not_yet_there, places, overwrite)
    )
    return [top / file.path for top, file in places]


def _not_yet_there(places: list[tuple[Path, File]], overwrite: bool) -> list[tuple[Path, File]]:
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


async def _transfer_each(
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
