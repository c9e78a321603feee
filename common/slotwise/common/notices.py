"""An attempt's notices: what its owner should hear of, whatever its outcome."""

from slotwise.v1.task_pb2 import Attempt

TRUNCATED = "it wrote more than the limit, and the rest of its output was dropped"


def notices_of(attempt: Attempt) -> list[str]:
    """The attempt's notices, as every command and page shows them."""
    return [*attempt.notices, *([TRUNCATED] if attempt.output_truncated else [])]
