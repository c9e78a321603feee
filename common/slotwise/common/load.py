"""The load indexes that bots report, and that a request may select or order hosts by."""

import re

LOAD_INDEXES = ("r15s", "r1m", "r15m", "ut")
"""Three averages of the run queue's length for each core, and the busy share of the CPUs."""

_NAMES = re.compile(rf"\b(?:{'|'.join(LOAD_INDEXES)})\b")


def names_load_index(request: str) -> bool:
    return _NAMES.search(request) is not None
