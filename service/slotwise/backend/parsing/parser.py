"""Parsing resource requests outside the leader's tick, with users taking turns."""

import asyncio
import contextlib
import json
import pickle
import sys
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from subprocess import PIPE

import structlog

from slotwise.backend.parsing import child as parsing
from slotwise.request.model import Request
from slotwise.request.parser import adopt_parsed

log = structlog.get_logger()

_IN_PROCESS_LENGTH = 1024
"""A longer request goes to a child process. A thread would compete for the interpreter."""
_SLICE_SECONDS = 0.005
_RESTART_SECONDS = 1.0
_RECENT = 64


class RequestParse:
    """The parse of one request's text. It stays cached for as long as something refers to it."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.result: Request | str | None = None
        """The request, or a message that says what is wrong with it. None until it is parsed."""
        self.done = asyncio.Event()
        """This is set when there is a result, or when the term ends first."""

    @property
    def is_long(self) -> bool:
        return len(self.text) > _IN_PROCESS_LENGTH


async def wait_for_all(parses: Iterable[RequestParse], seconds: float | None) -> None:
    """Waits until all the parses are done, or the time is up."""
    if unfinished := [parse for parse in parses if parse.result is None]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                for parse in unfinished:
                    await parse.done.wait()


class _ParseQueue:
    """A queue of parses in which users take turns. It skips those that nobody wants any more."""

    def __init__(self) -> None:
        self._by_user: dict[str, deque[weakref.ref[RequestParse]]] = {}
        self._joined = asyncio.Event()

    def add(self, parse: RequestParse, user: str) -> None:
        self._by_user.setdefault(user, deque()).append(weakref.ref(parse))
        self._joined.set()

    async def next(self) -> RequestParse:
        while True:
            while not self._by_user:
                self._joined.clear()
                await self._joined.wait()
            user = next(iter(self._by_user))
            waiting = self._by_user.pop(user)
            parse = waiting.popleft()()
            if waiting:
                self._by_user[user] = waiting
            if parse:
                return parse


class RequestParser:
    """The leader's parser, which parses each distinct text once. It works only during `run`."""

    def __init__(self, on_finish: Callable[[RequestParse], object]) -> None:
        self._on_finish = on_finish
        self._parses: weakref.WeakValueDictionary[str, RequestParse] = weakref.WeakValueDictionary()
        self._recent: deque[RequestParse] = deque(maxlen=_RECENT)
        self._short, self._long = _ParseQueue(), _ParseQueue()
        self._stopped = False

    def submit(self, text: str, user: str) -> RequestParse:
        parse = self._parses.get(text)
        if parse is None:
            parse = self._parses[text] = RequestParse(text)
            self._recent.append(parse)
            (self._long if parse.is_long else self._short).add(parse, user)
        if self._stopped:
            parse.done.set()
        return parse

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._parse_short())
                group.create_task(self._parse_long())
        finally:
            # Callers that wait go on to find that the term is over.
            self._stopped = True
            for parse in list(self._parses.values()):
                parse.done.set()

    def _finish(self, parse: RequestParse, result: Request | str) -> None:
        parse.result = result if isinstance(result, str) else adopt_parsed(parse.text, result)
        parse.done.set()
        self._on_finish(parse)

    async def _parse_short(self) -> None:
        spent_seconds = 0.0
        while True:
            parse = await self._short.next()
            began = time.monotonic()
            self._finish(parse, parsing.parse(parse.text))
            spent_seconds += time.monotonic() - began
            if spent_seconds > _SLICE_SECONDS:
                spent_seconds = 0
                await asyncio.sleep(0)

    async def _parse_long(self) -> None:
        """Parses long requests in a child, which starts with the first and again if it dies."""
        parse = await self._long.next()
        while True:
            child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", parsing.__name__),
                stdin=PIPE,
                stdout=PIPE,
                start_new_session=True,
            )
            try:
                while True:
                    self._finish(parse, await _ask(child, parse.text))
                    parse = await self._long.next()
            except (asyncio.IncompleteReadError, ConnectionError):
                log.warning("the process that parses long requests died; starting another")
            finally:
                with contextlib.suppress(ProcessLookupError):
                    child.kill()
                await child.communicate(b"")
            # The request goes to the back of the queue, in case it killed the child.
            self._long.add(parse, user="")
            await asyncio.sleep(_RESTART_SECONDS)
            parse = await self._long.next()


async def _ask(child: asyncio.subprocess.Process, text: str) -> Request | str:
    assert child.stdin and child.stdout
    child.stdin.write(json.dumps(text).encode() + b"\n")
    await child.stdin.drain()
    size = int.from_bytes(await child.stdout.readexactly(parsing.SIZE_BYTES))
    result: Request | str = pickle.loads(await child.stdout.readexactly(size))
    return result
