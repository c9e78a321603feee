"""How long to wait before trying again."""

_MAX_DOUBLINGS = 64


def doubling_delay(failures: int, first_seconds: float, max_seconds: float) -> float:
    """The wait after that many failures in a row. Callers that may fail together add jitter."""
    return min(max_seconds, first_seconds * 2.0 ** min(failures - 1, _MAX_DOUBLINGS))
