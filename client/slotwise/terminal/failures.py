"""Turns whatever stopped a command into a line or two, and an exit code."""

import os
import sys

import typer

from slotwise.common.errors import InputError, quoted
from slotwise.terminal.output import say

FAILED = 1
BAD_USAGE = 2
NO_EXIT_CODE = 125
INTERRUPTED = 130
PIPE_CLOSED = 141


def report_failure(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt | typer.Abort):
        return INTERRUPTED
    if isinstance(error, BrokenPipeError):
        # Python flushes stdout once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    if os.environ.get("SLOTWISE_DEBUG"):
        raise error
    if isinstance(error, typer.TyperException):
        _report_usage(error)
        return BAD_USAGE
    first, *rest = _cause(error).splitlines() or [""]
    for line in (f"error: {first}", *rest):
        say(line)
    return FAILED


def _report_usage(error: Exception) -> None:
    # A group that was given no subcommand has printed its help, and has no more to say.
    if message := getattr(error, "format_message", error.__str__)():
        say(f"error: {message}")
        context = getattr(error, "ctx", None)
        say(f"See `{context.command_path if context else 'slotwise'} --help`.")


def _cause(error: BaseException) -> str:
    import grpc

    from slotwise.client.errors import CANNOT_REACH, SlotwiseError, from_rpc_error

    if isinstance(error, ExceptionGroup):
        return _cause(error.exceptions[0])
    if isinstance(error, grpc.RpcError):
        error = from_rpc_error(error)
    if isinstance(error, SlotwiseError):
        way_out = ""
        if error.code == grpc.StatusCode.UNAUTHENTICATED:
            way_out = "\nSet SLOTWISE_TOKEN to a token of this farm."
        elif error.code == grpc.StatusCode.UNAVAILABLE and error.message.startswith(CANNOT_REACH):
            way_out = "\nCheck SLOTWISE_SERVER, and that the farm is up."
        # Users type no field of the API, so it is named only where the cause does not say as much.
        field = (error.field or "").rpartition(".")[2]
        is_plain = field in ("", "id", "ids", "parent", *error.cause.split())
        cause = error.cause if is_plain else f"{field}: {error.cause}"
        return cause + way_out
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, UnicodeEncodeError) and error.encoding == "utf-8":
        return f"{quoted(error.object)} is not UTF-8 text"
    if isinstance(error, OSError):
        return f"{error.filename}: {error.strerror}" if error.filename else str(error)
    summary = str(error).partition("\n")[0][:300]
    return f"unexpected {type(error).__name__}: {summary}\nSet SLOTWISE_DEBUG=1 to see where."
