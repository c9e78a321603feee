"""Erasing the scratch directories that a bot has kept for tasks that have since been deleted."""

import asyncio
from contextlib import suppress

import grpc

from slotwise.bot.files.workdir import WorkDir
from slotwise.common.channels import bearer
from slotwise.v1.files_pb2 import FindDeletedTasksRequest
from slotwise.v1.files_pb2_grpc import FilesStub

_ASK_SECONDS = 300
_CALL_SECONDS = 60
_PAGE_SIZE = 2000


async def erase_deleted_forever(work_dir: WorkDir, api: grpc.aio.Channel, token: str) -> None:
    while True:
        await asyncio.sleep(_ASK_SECONDS)
        with suppress(grpc.RpcError, OSError):
            await erase_deleted(work_dir, api, token)


async def erase_deleted(work_dir: WorkDir, api: grpc.aio.Channel, token: str) -> None:
    stub, task_ids = FilesStub(api), list(work_dir.kept_tasks())
    deleted: set[str] = set()
    for start in range(0, len(task_ids), _PAGE_SIZE):
        request = FindDeletedTasksRequest(task_ids=task_ids[start : start + _PAGE_SIZE])
        reply = await stub.FindDeletedTasks(request, metadata=bearer(token), timeout=_CALL_SECONDS)
        deleted.update(reply.task_ids)
    if deleted:
        await work_dir.erase_kept(deleted)
