"""The handler of notice items."""

import asyncio
import os
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPException, InvalidURL

from slotwise.dispatch.notices import mail, webhook
from slotwise.farmfile.channels import Channel
from slotwise.pushqueue.outcomes import Item, Outcome, Verdict
from slotwise.tasks.rules import RulesCache
from slotwise.v1.stored_pb2 import Notice

_SENT_AT_ONCE = 4
# A turn and the last delivery in it end before the dispatcher's own limit.
_TURN_SECONDS = 2.0
_DELIVERY_SECONDS = 20.0
_GIVE_UP_SECONDS = 86400


class Notifier:
    """The notifier sends each channel's notices on threads of its own, so none delays another."""

    def __init__(self, rules: RulesCache) -> None:
        self._rules = rules
        self._threads: defaultdict[str, ThreadPoolExecutor] = defaultdict(
            partial(ThreadPoolExecutor, _SENT_AT_ONCE)
        )

    async def handle(self, items: list[Item]) -> list[Verdict]:
        """Sends what it can in one turn. All items are of one channel."""
        channels = (await self._rules.of_pool(items[0].pool)).farm.notify
        verdicts: dict[int, Verdict] = {}
        waiting = iter(items)
        deadline = time.monotonic() + _TURN_SECONDS

        async def send_in_turn() -> None:
            for item in waiting:
                notice = Notice.FromString(item.body)
                verdict = await self._send(item.lane, channels.get(notice.channel), notice)
                if verdict.outcome is Outcome.TRANSIENT and item.age_seconds > _GIVE_UP_SECONDS:
                    verdict = verdict._replace(outcome=Outcome.FATAL)
                verdicts[item.id] = verdict
                if verdict.backend_down or time.monotonic() > deadline:
                    return

        await asyncio.gather(*(send_in_turn() for _ in range(_SENT_AT_ONCE)))
        return [verdicts.get(item.id, Verdict(Outcome.UNTRIED)) for item in items]

    async def _send(self, lane: str, channel: Channel | None, notice: Notice) -> Verdict:
        domain = notice.address.partition("@")[2]
        if channel is None or domain not in (channel.domains or [""]):
            return Verdict(Outcome.IGNORE, "NOT_FOUND", "the farm file no longer allows it")
        # Another worker may have the variable.
        if not (url := os.environ.get(channel.env, "").strip()):
            return _down(notice, f"{channel.env} is not set for this worker")
        # No message repeats the URL, which often holds a secret.
        scheme = "smtp" if channel.domains else "http"
        bad_url = f"{channel.env} must hold a URL like {scheme}://HOST or {scheme}s://HOST"
        if not url.startswith((f"{scheme}://", f"{scheme}s://")):
            return Verdict(Outcome.FATAL, "INVALID_ARGUMENT", bad_url)
        if channel.domains:
            send = partial(mail.send, url, channel.sender or f"slotwise@{channel.domains[0]}")
        else:
            send = partial(webhook.post, url)
        try:
            async with asyncio.timeout(_DELIVERY_SECONDS):
                sending = self._threads[lane].submit(send, notice, _DELIVERY_SECONDS)
                return await asyncio.wrap_future(sending)
        except OSError as error:
            return _down(notice, str(error) or "it did not answer in time")
        except (InvalidURL, ValueError):
            return Verdict(Outcome.FATAL, "INVALID_ARGUMENT", bad_url)
        except HTTPException:
            return _down(notice, "its answer was not HTTP")


def _down(notice: Notice, cause: str) -> Verdict:
    message = f"the channel {notice.channel} can't be reached: {cause}"
    return Verdict(Outcome.TRANSIENT, "UNAVAILABLE", message, backend_down=True)
