"""Posting a notice as JSON."""

import base64
import json
import urllib.request
from http import HTTPStatus
from urllib.parse import unquote_to_bytes, urlsplit

from slotwise.dispatch.notices.wording import facts, headline
from slotwise.pushqueue.outcomes import DONE, Outcome, Verdict
from slotwise.v1.stored_pb2 import Notice

_OUTCOMES: dict[int, Outcome] = {
    HTTPStatus.REQUEST_TIMEOUT: Outcome.TRANSIENT,
    HTTPStatus.TOO_EARLY: Outcome.TRANSIENT,
    HTTPStatus.TOO_MANY_REQUESTS: Outcome.TRANSIENT,
    # The receiver has it already, or wants no more.
    HTTPStatus.CONFLICT: Outcome.IGNORE,
    HTTPStatus.GONE: Outcome.IGNORE,
}


def post(url: str, notice: Notice, timeout_seconds: float) -> Verdict:
    """Blocks until the receiver answers. Raises `OSError` or `HTTPException` if it does not."""
    event = "begin" if notice.state == "RUNNING" else "end"
    body = {"id": notice.id, "event": event, "text": headline(notice), "task": facts(notice)}
    headers = {"Content-Type": "application/json", "Idempotency-Key": notice.id}
    place = urlsplit(url)
    account, _, host = place.netloc.rpartition("@")
    if account:
        # urllib would look the password up as part of the host's name.
        pair = unquote_to_bytes(f"{place.username}:{place.password or ''}")
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
        url = place._replace(netloc=host).geturl()
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    # This opener follows no redirect, so a notice goes only where the operator said.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.HTTPSHandler())
    with opener.open(request, timeout=timeout_seconds) as reply:
        status = reply.status
    if 200 <= status < 300:
        return DONE
    outcome = _OUTCOMES.get(status, Outcome.TRANSIENT if status >= 500 else Outcome.FATAL)
    return Verdict(outcome, f"HTTP_{status}", f"the channel {notice.channel} refused it")
