"""Uploading the inputs of tasks. Only content that the farm lacks is sent."""

import asyncio
import hashlib
import os
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from functools import partial
from io import BytesIO
from typing import BinaryIO

import grpc

from slotwise.client.calls import Calls
from slotwise.client.errors import SlotwiseError
from slotwise.client.inputs import Inputs
from slotwise.client.specs import PathLike
from slotwise.client.transfers import transfer_each
from slotwise.common import files
from slotwise.common.errors import InputError
from slotwise.common.inputs import MAX_LIST_BYTES, check_entries
from slotwise.v1 import files_pb2 as pb
from slotwise.v1.files_pb2_grpc import FilesStub
from slotwise.v1.task_pb2 import File, FileList, Task

MAX_INLINE_INPUTS = 100
"""More go as a list, which keeps them out of the task's row and of every reply about it."""


async def attach_inputs(
    calls: Calls,
    wanted: Sequence[tuple[Task, PathLike | Sequence[PathLike]]],
    on_notice: Callable[[str], None] | None,
) -> None:
    """Fills in each task's `inputs`. A file is read once, however many tasks name it."""
    tasks_by_inputs: dict[tuple[tuple[str, ...], tuple[str, ...]], list[Task]] = {}
    for task, given in wanted:
        paths = [given] if isinstance(given, str | os.PathLike) else given
        key = tuple(os.fspath(path) for path in paths), tuple(task.exclude)
        tasks_by_inputs.setdefault(key, []).append(task)
    listed = await asyncio.to_thread(lambda: [Inputs(*key) for key in tasks_by_inputs])
    if on_notice:
        for notice in dict.fromkeys(notice for inputs in listed for notice in inputs.notices):
            on_notice(notice)
    shipment = Shipment(calls)
    await shipment.check_sizes(listed)
    described = await asyncio.to_thread(lambda: [shipment.describe(one) for one in listed])
    await shipment.upload(
        entry for entries in described if len(entries) <= MAX_INLINE_INPUTS for entry in entries
    )
    for tasks, entries in zip(tasks_by_inputs.values(), described, strict=True):
        # An input with nothing in it still asks for a scratch directory.
        is_inline = 0 < len(entries) <= MAX_INLINE_INPUTS
        inputs = entries if is_inline else [await shipment.upload_list(entries)]
        for task in tasks:
            task.inputs.extend(inputs)


class Shipment:
    """The content that some tasks need, and where to read it."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._stub = FilesStub(calls.channel)
        self._hashes: dict[str, tuple[str, int]] = {}
        self._sources: dict[str, str | bytes] = {}
        """For each hash, a path or the content itself."""

    async def check_sizes(self, listed: Sequence[Inputs]) -> None:
        """Refuses what is too large, before it is read. Only then is the farm asked its limits."""
        if large := [inputs for inputs in listed if inputs.excess(files.DATABASE_LIMITS)]:
            farm = await self._find_missing([])
            limits = files.SizeLimits(farm.max_file_bytes, farm.max_task_bytes)
            for inputs in large:
                if excess := inputs.excess(limits):
                    raise InputError(excess)

    def describe(self, inputs: Inputs) -> list[File]:
        entries = []
        for path, found in inputs.found.items():
            if found.kind != File.KIND_UNSPECIFIED:
                entries.append(File(path=path, kind=found.kind, target=found.target))
                continue
            if found.source not in self._hashes:
                with open(found.source, "rb", buffering=0) as file:
                    self._hashes[found.source] = files.hash_file(file)
            sha256, size_bytes = self._hashes[found.source]
            self._sources[sha256] = found.source
            entries.append(
                File(path=path, sha256=sha256, size_bytes=size_bytes, executable=found.executable)
            )
        check_entries(entries)
        return entries

    def describe_content(self, path: str, data: bytes) -> File:
        sha256 = hashlib.sha256(data).hexdigest()
        self._sources[sha256] = data
        return File(path=path, sha256=sha256, size_bytes=len(data))

    async def upload_list(self, entries: Sequence[File]) -> File:
        """Returns the one input that stands for these. A repeat costs a single small call."""
        # The same files make the same list, in whatever order they were named.
        entries = sorted(entries, key=lambda entry: entry.path)
        data = FileList(files=entries).SerializeToString(deterministic=True)
        if len(data) > MAX_LIST_BYTES:
            limit = f"{MAX_LIST_BYTES >> 20} MiB"
            raise InputError(f"the list of the inputs' names is over the limit of {limit}")
        sha256 = hashlib.sha256(data).hexdigest()
        self._sources[sha256] = data
        whole = File(kind=File.LIST, sha256=sha256, size_bytes=len(data), entries=len(entries))
        add = partial(
            self._calls.unary, self._stub.AddFileList, pb.AddFileListRequest(sha256=sha256)
        )
        try:
            await add()
        except SlotwiseError as error:
            if error.code != grpc.StatusCode.NOT_FOUND:
                raise
            await self.upload([*entries, whole])
            await add()
        return whole

    async def upload(self, entries: Iterable[File]) -> None:
        sizes = {entry.sha256: entry.size_bytes for entry in entries if entry.sha256}
        hashes, missing = list(sizes), list[str]()
        for start in range(0, len(hashes), files.MAX_TASK_FILES):
            reply = await self._find_missing(hashes[start : start + files.MAX_TASK_FILES])
            missing += reply.sha256s
        metadata = self._calls.metadata

        async def send(some: list[str]) -> None:
            if (size_bytes := sizes[some[0]]) > files.SMALL_FILE_BYTES:
                await self._stub.UploadFile(self._pieces(some[0], size_bytes), metadata=metadata)
            else:
                request = await asyncio.to_thread(self._batch, some, sizes)
                await self._stub.UploadFiles(request, metadata=metadata)

        transfers = files.in_transfers((sha256, sizes[sha256]) for sha256 in missing)
        await transfer_each(self._calls, send, transfers)

    async def _find_missing(self, hashes: Sequence[str]) -> pb.FindMissingFilesResponse:
        request = pb.FindMissingFilesRequest(sha256s=hashes)
        return await self._calls.unary(self._stub.FindMissingFiles, request)

    def _open(self, sha256: str) -> BinaryIO:
        source = self._sources[sha256]
        return BytesIO(source) if isinstance(source, bytes) else open(source, "rb")

    def _batch(self, hashes: list[str], sizes: dict[str, int]) -> pb.UploadFilesRequest:
        request = pb.UploadFilesRequest()
        for sha256 in hashes:
            with self._open(sha256) as file:
                request.files.add(sha256=sha256, data=file.read(sizes[sha256]))
        return request

    async def _pieces(self, sha256: str, size_bytes: int) -> AsyncIterator[pb.UploadFileRequest]:
        with self._open(sha256) as file:
            data = await asyncio.to_thread(file.read, files.CHUNK_BYTES)
            yield pb.UploadFileRequest(sha256=sha256, size_bytes=size_bytes, data=data)
            while data := await asyncio.to_thread(file.read, files.CHUNK_BYTES):
                yield pb.UploadFileRequest(data=data)
