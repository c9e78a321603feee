"""Ports that no other test takes before their server listens, or while it is down."""

import itertools
import os
import random

from slotwise.local.ports import is_free

# Above the ports of local farms and of Linux's outgoing connections. Each process has its share.
_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_WORKERS = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
_PORTS = range(61_000 + _WORKER, 65_536, _WORKERS)
_in_turn = itertools.cycle(random.SystemRandom().sample(_PORTS, len(_PORTS)))


def free_port():
    return next(filter(is_free, itertools.islice(_in_turn, len(_PORTS))))
