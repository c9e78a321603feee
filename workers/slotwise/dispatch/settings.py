from typing import Annotated

from pydantic import AfterValidator, Field

from slotwise.server.settings import RoleSettings, Seconds, StoreUrl


def _check_retention(seconds: float) -> float:
    # `0` meant as for ever, `90` as days or `3m` as months would delete everything.
    if seconds < 3600:
        raise ValueError("it must be 1h or more; write it like 12h or 90d")
    return seconds


class WorkerSettings(RoleSettings):
    server: str = "127.0.0.1:7470"
    """The API, as `HOST:PORT`."""
    token: str = Field(repr=False)
    backend: str | None = None
    """A backend to call in place of the pools' leaders, as `HOST:PORT`."""
    store_url: StoreUrl | None = None
    retention: Annotated[Seconds, AfterValidator(_check_retention)] = 90 * 86400
    """How long a finished task is kept."""
    queue_lease: Seconds = Field(default=10, gt=0)
    """How long the items of a worker that died or froze wait for another."""
    sweep_interval: Seconds = Field(default=10, gt=0)
    """The rest between two visits to all unfinished tasks."""
