"""Refusals, as `google.rpc` statuses with details that a program can read."""

import asyncio
from dataclasses import dataclass

import grpc
from google.rpc import error_details_pb2, status_pb2

from slotwise.common.errors import InputError
from slotwise.common.times import to_duration

# Statuses travel in a header, and clients drop headers of more than 8 KiB.
_MAX_MESSAGE_BYTES = 1200


class RefusedError(Exception):
    """A call, or one item of a batch, fails with this code and message."""

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        *,
        field: str | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        message = message.encode()[:_MAX_MESSAGE_BYTES].decode(errors="ignore")
        super().__init__(f"{field}: {message}" if field else message)
        self.code = code
        self.message = message
        self.field = field
        self.retry_seconds = retry_seconds

    def status(self) -> status_pb2.Status:
        status = status_pb2.Status(code=self.code.value[0], message=str(self))
        if self.field:
            bad_request = error_details_pb2.BadRequest()
            bad_request.field_violations.add(field=self.field, description=self.message)
            status.details.add().Pack(bad_request)
        if self.retry_seconds is not None:
            retry = error_details_pb2.RetryInfo(retry_delay=to_duration(self.retry_seconds))
            status.details.add().Pack(retry)
        return status


def invalid(field: str, message: str) -> RefusedError:
    return RefusedError(grpc.StatusCode.INVALID_ARGUMENT, message, field=field)


def not_found(field: str, message: str) -> RefusedError:
    return RefusedError(grpc.StatusCode.NOT_FOUND, message, field=field)


def denied(message: str) -> RefusedError:
    return RefusedError(grpc.StatusCode.PERMISSION_DENIED, message)


def failed_precondition(message: str) -> RefusedError:
    return RefusedError(grpc.StatusCode.FAILED_PRECONDITION, message)


def unavailable(message: str) -> RefusedError:
    return RefusedError(grpc.StatusCode.UNAVAILABLE, message)


def overloaded(message: str) -> RefusedError:
    return RefusedError(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_seconds=1)


@dataclass(slots=True)
class reading:
    """Blames `field` for a parser's complaint. A generator would cost several times as much."""

    field: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, InputError):
            raise invalid(self.field, str(error)) from None


@dataclass(slots=True)
class if_cut_off:
    """Refuses with `message` when something that the task waits for is cancelled, but not the task.

    Closing a channel does that to its calls. gRPC would leave the task's own caller unanswered.
    """

    message: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, asyncio.CancelledError):
            task = asyncio.current_task()
            if task and not task.cancelling():
                raise unavailable(self.message) from None
