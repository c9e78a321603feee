"""When a failed call is made again."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from slotwise.client.errors import SlotwiseError, from_rpc_error
from slotwise.common.backoff import doubling_delay
from slotwise.common.channels import TRANSIENT_CODES

CALL_TIMEOUT_SECONDS = 300
"""A backstop only: pings find a dead server within seconds."""

_FIRST_DELAY_SECONDS = 0.05
_MAX_DELAY_SECONDS = 1.0
_QUIET_SECONDS = 3

# A server that shuts down cancels the calls that are open.
_OUTAGE_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    server: str
    seconds: float
    on_outage: Callable[[SlotwiseError], None] | None


class CallBackoff:
    """Follows one run of failures. With `outlast_outages`, an absent server never ends it."""

    def __init__(self, policy: RetryPolicy, *, outlast_outages: bool = False) -> None:
        self._policy = policy
        self._outlast_outages = outlast_outages
        self.reset()

    def reset(self) -> None:
        self._failing_since: float | None = None
        self._failures = 0
        self._reported = False

    def delay_after(self, failure: grpc.RpcError | SlotwiseError) -> float:
        """Seconds to wait before the next try. Raises `SlotwiseError` if there is to be none."""
        policy = self._policy
        error = (
            failure
            if isinstance(failure, SlotwiseError)
            else from_rpc_error(failure, policy.server)
        )
        if not is_transient(error):
            raise error from None
        self._failing_since = self._failing_since or time.monotonic()
        failing_seconds = time.monotonic() - self._failing_since
        endless = self._outlast_outages and (error.code in _OUTAGE_CODES or error.retry_seconds)
        if failing_seconds >= policy.seconds and not endless:
            raise error from None
        if endless and failing_seconds > _QUIET_SECONDS and policy.on_outage and not self._reported:
            self._reported = True
            policy.on_outage(error)
        self._failures += 1
        delay_seconds = doubling_delay(self._failures, _FIRST_DELAY_SECONDS, _MAX_DELAY_SECONDS)
        return max(delay_seconds, error.retry_seconds or 0) * random.uniform(1, 1.5)


def is_transient(error: SlotwiseError) -> bool:
    return (
        error.code in TRANSIENT_CODES
        or error.code in _OUTAGE_CODES
        or error.retry_seconds is not None
    )
