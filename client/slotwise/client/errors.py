"""What the client raises when the server refuses a call or cannot be reached."""

from collections.abc import Sequence
from typing import Any

import grpc
from google.rpc import status_pb2

CANNOT_REACH = "cannot reach"
"""How a message begins when no server answered."""

_CODES = {code.value[0]: code for code in grpc.StatusCode}


class SlotwiseError(Exception):
    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        field: str | None = None,
        retry_seconds: float | None = None,
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.field = field
        """The field of the request that was at fault, if one was."""
        self.retry_seconds = retry_seconds
        """How soon the server asked to be called again, if it did."""

    def __str__(self) -> str:
        return self.message

    @property
    def cause(self) -> str:
        """The message without the field's name."""
        return self.message.removeprefix(f"{self.field}: ")


class BatchError(SlotwiseError):
    """Some of many tasks were not submitted. `results` has an id or an error for each, in order."""

    def __init__(self, results: Sequence[str | SlotwiseError]) -> None:
        errors = [(at, one) for at, one in enumerate(results) if isinstance(one, SlotwiseError)]
        position, first = errors[0]
        summary = f"{len(errors)} of {len(results)} tasks failed to submit; tasks[{position}]"
        super().__init__(first.code, f"{summary}: {first}", first.field)
        self.results = results


class FunctionError(Exception):
    """A function's task gave neither its value nor its exception."""

    def __init__(self, task_id: str, cause: str) -> None:
        super().__init__(task_id, cause)
        self.task_id = task_id
        self.cause = cause

    def __str__(self) -> str:
        return f"task {self.task_id}: {self.cause}"


def from_status(status: status_pb2.Status) -> SlotwiseError:
    from google.rpc import error_details_pb2

    error = SlotwiseError(_CODES.get(status.code, grpc.StatusCode.UNKNOWN), status.message)
    bad_request, retry = error_details_pb2.BadRequest(), error_details_pb2.RetryInfo()
    for detail in status.details:
        if detail.Unpack(bad_request) and bad_request.field_violations:
            error.field = bad_request.field_violations[0].field
        elif detail.Unpack(retry):
            error.retry_seconds = retry.retry_delay.ToTimedelta().total_seconds()
    return error


def from_rpc_error(error: Any, server: str = "the server") -> SlotwiseError:
    for key, value in error.trailing_metadata() or ():
        if key == "grpc-status-details-bin":
            return from_status(status_pb2.Status.FromString(value))
    code, details = error.code(), error.details() or error.code().name
    if code == grpc.StatusCode.DEADLINE_EXCEEDED:
        details = f"{server} did not answer before the call's deadline"
    elif code == grpc.StatusCode.UNAVAILABLE:
        details = f"{CANNOT_REACH} {server}: {details.rpartition('last error: ')[2]}"
    return SlotwiseError(code, details)
