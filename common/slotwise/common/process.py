"""How every long-running role starts, logs and stops."""

import asyncio
import gc
import logging
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import structlog
import uvloop

# macOS has no hard limit to speak of, and refuses a soft one above this.
_MAX_OPEN_FILES = 10_240 if sys.platform == "darwin" else 2**20

SERVER_STOP_SECONDS = 4.0
"""How long an API, backend or worker may take to wind down. A hard exit loses no work."""


class _Logger:
    """A logger that drops a line it cannot write, since a full disk must not end a role."""

    def info(self, line: str) -> None:
        with suppress(OSError):
            os.write(sys.stderr.fileno(), f"{line}\n".encode())

    debug = warning = error = critical = exception = info


def configure_logging(role: str) -> None:
    """Logs go to stderr, one JSON object a line, which also keeps users' text from forging one."""
    level = os.environ.get("SLOTWISE_LOG_LEVEL", "info")
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(
            logging.getLevelNamesMapping().get(level.upper(), logging.INFO)
        ),
        logger_factory=lambda *_: _Logger(),
        cache_logger_on_first_use=True,
    )
    structlog.contextvars.bind_contextvars(role=role)


def raise_open_file_limit() -> None:
    """Raises the limit on open files. The usual 1,024 is too few for a server or a large bot."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MAX_OPEN_FILES)), hard))


def collect_garbage_rarely() -> None:
    """Spares the collector from rescanning the many objects that imports and batches make."""
    gc.set_threshold(50_000, 20, 100)


def run_role(
    role: str,
    main: Callable[[asyncio.Event], Coroutine[Any, Any, None]],
    *,
    stop_seconds: float | None = None,
) -> None:
    """Runs `main`, which should wind down and return once SIGTERM or SIGINT sets its event.

    After `stop_seconds` of that the process exits anyway, so that no frozen peer can keep it.
    """
    configure_logging(role)
    gc.freeze()
    collect_garbage_rarely()

    async def until_stopped() -> None:
        stop = asyncio.Event()

        def begin_stopping() -> None:
            if stop_seconds is not None and not stop.is_set():
                # A thread, since closing the event loop also waits for what hangs.
                timer = threading.Timer(stop_seconds, _exit_now, [role])
                timer.daemon = True
                timer.start()
            stop.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, begin_stopping)
        await main(stop)

    uvloop.run(until_stopped())


def _exit_now(role: str) -> None:
    structlog.get_logger().warning("exiting without waiting any longer for its peers", role=role)
    os._exit(0)
