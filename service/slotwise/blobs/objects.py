"""The object store: S3, or anything like it.

Each object gets a random name and is never rewritten. So no write can race with a delete, and a
name tells nothing of its content.
"""

import asyncio
import re
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import NamedTuple, TypeVar

import grpc
import structlog

from slotwise.blobs import postgres as sql
from slotwise.common.errors import InputError
from slotwise.db.database import Database
from slotwise.server.errors import RefusedError, unavailable

log = structlog.get_logger()

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_PAGE_SIZE = 1000
_REQUESTS_AT_ONCE = 16
_REQUEST_TIMEOUT = timedelta(seconds=20)
_PROBE_SECONDS = 2.0
_PROBE_REUSE_SECONDS = 1.0
_FAILED_WRITE_SECONDS = 10.0

_NOT_ANSWERING = "is not answering"
_CAUSES = {
    "is full": re.compile(r"StorageFull|Quota ?Exceeded|Insufficient ?Storage", re.IGNORECASE),
    "has no such bucket": re.compile("NoSuchBucket"),
    "refuses the farm's keys": re.compile("403 Forbidden|401 Unauthorized|ExpiredToken"),
}


class ListedObject(NamedTuple):
    name: str
    written_at: datetime


async def in_parallel(
    request: Callable[[Item], Awaitable[Answer]], items: Iterable[Item]
) -> list[Answer]:
    """Makes a request for each item, a few at a time. The first failure ends them all."""
    turns = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def in_turn(item: Item) -> Answer:
        async with turns:
            return await request(item)

    try:
        async with asyncio.TaskGroup() as group:
            requests = [group.create_task(in_turn(item)) for item in items]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [one.result() for one in requests]


class ObjectStore:
    """This farm's objects. A failure is UNAVAILABLE, which bots and clients answer by waiting."""

    def __init__(self, url: str, database: Database) -> None:
        try:
            from obstore.exceptions import BaseError
            from obstore.store import S3Store
        except ImportError:
            raise InputError("SLOTWISE_STORE_URL needs `pip install 'slotwise[s3]'`") from None
        self.url = url
        self._database = database
        self._errors = (BaseError, OSError)
        try:
            self._bucket = S3Store.from_url(
                url,
                client_options={"allow_http": True, "timeout": _REQUEST_TIMEOUT},
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=5)},
            )
        except (BaseError, ValueError) as error:
            raise InputError(f"SLOTWISE_STORE_URL: {str(error).splitlines()[0]}") from None
        self._folder_name = ""
        self._failed_write: tuple[float, str] | None = None
        self._probe: asyncio.Task[str | None] | None = None
        self._probed_at = 0.0

    async def put(self, data: bytes | bytearray) -> str:
        """Stores a new object, and returns its name."""
        # After a failure only the probe waits for the store, so that callers are refused at once.
        if self._failed_write and (cause := await self._shared_probe()):
            raise unavailable(cause)
        name, folder = str(uuid.uuid4()), await self._folder()
        try:
            with self._reaching():
                await self._bucket.put_async(f"{folder}/{name}", bytes(data), use_multipart=False)
        except RefusedError as refusal:
            self._failed_write = time.monotonic(), refusal.message
            raise
        if not self._recent_failure():
            self._failed_write = None
        return name

    async def get(self, name: str, start: int = 0, end: int | None = None) -> bytes:
        path = f"{await self._folder()}/{name}"
        with self._reaching():
            try:
                if end is not None:
                    return bytes(await self._bucket.get_range_async(path, start=start, end=end))
                return bytes(await (await self._bucket.get_async(path)).bytes_async())
            except FileNotFoundError:
                problem = f"the object store {self.url} has no object {path}"
                raise RefusedError(grpc.StatusCode.DATA_LOSS, problem) from None

    async def has(self, name: str) -> bool:
        path = f"{await self._folder()}/{name}"
        with self._reaching():
            try:
                await self._bucket.head_async(path)
            except FileNotFoundError:
                return False
        return True

    async def delete(self, names: Sequence[str]) -> None:
        folder = await self._folder()
        with self._reaching():
            await self._bucket.delete_async([f"{folder}/{name}" for name in names])

    async def list_after(self, name: str) -> list[ListedObject]:
        """The next page of objects in the order of their names, or nothing after the last."""
        folder = await self._folder()
        with self._reaching():
            pages = self._bucket.list(folder, offset=f"{folder}/{name}", chunk_size=_PAGE_SIZE)
            async for page in pages:
                listed = (
                    ListedObject(one["path"].removeprefix(f"{folder}/"), one["last_modified"])
                    for one in page
                )
                if ours := [one for one in listed if _NAME.fullmatch(one.name)]:
                    return ours
        return []

    async def trouble(self) -> str | None:
        """Why objects can't be stored, or None if they can. It answers within a few seconds."""
        # A store that is nearly full takes the probe's small object, and refuses real ones.
        return await self._shared_probe() or self._recent_failure()

    def _recent_failure(self) -> str | None:
        failed_at, cause = self._failed_write or (0.0, None)
        return cause if time.monotonic() - failed_at < _FAILED_WRITE_SECONDS else None

    async def _shared_probe(self) -> str | None:
        folder, now = await self._folder(), time.monotonic()
        if not self._probe or (self._probe.done() and now - self._probed_at > _PROBE_REUSE_SECONDS):
            self._probe, self._probed_at = asyncio.create_task(self._write_probe(folder)), now
        seconds_left = max(0.0, self._probed_at + _PROBE_SECONDS - now)
        await asyncio.wait([self._probe], timeout=seconds_left)
        return self._probe.result() if self._probe.done() else self._describe(_NOT_ANSWERING)

    async def _write_probe(self, folder: str) -> str | None:
        try:
            with self._reaching():
                await self._bucket.put_async(f"{folder}/probe", b"probe")
        except RefusedError as refusal:
            return refusal.message
        return None

    async def _folder(self) -> str:
        if not self._folder_name:
            (self._folder_name,) = await self._database.fetch(sql.OBJECT_FOLDER)
        return self._folder_name

    def _describe(self, cause: str) -> str:
        return f"the object store {self.url} {cause}"

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        """Turns the library's errors, which name hosts and keys, into what anyone may be told."""
        try:
            yield
        except self._errors as error:
            text = str(error)
            log.warning("a request to the object store failed", error=text.partition("\n\n")[0])
            causes = (cause for cause, pattern in _CAUSES.items() if pattern.search(text))
            raise unavailable(self._describe(next(causes, _NOT_ANSWERING))) from None
