"""Whether a farm can take work yet."""

from functools import partial

from google.protobuf.empty_pb2 import Empty

from slotwise.client.blocking import Client
from slotwise.client.errors import SlotwiseError
from slotwise.client.retries import is_transient
from slotwise.client.stubs import pages
from slotwise.v1.pools_pb2 import Bot, ListBotsRequest

_CALL_TIMEOUT_SECONDS = 5


def awaited_role(client: Client, bots: set[str], pool: str = "") -> str | None:
    """The first role that is not ready, or None if a backend leads and these bots are online."""
    role = "api"
    try:
        client.admin.GetCaller(Empty(), timeout=_CALL_TIMEOUT_SECONDS)
        role = "backend"
        return "bot" if bots - _online_bots(client, pool) else None
    except SlotwiseError as error:
        if not is_transient(error):
            raise
        return role


def _online_bots(client: Client, pool: str) -> set[str]:
    list_bots = partial(client.pools.ListBots, timeout=_CALL_TIMEOUT_SECONDS)
    replies = pages(list_bots, ListBotsRequest(pool=pool))
    return {bot.name for reply in replies for bot in reply.bots if bot.state != Bot.OFFLINE}
