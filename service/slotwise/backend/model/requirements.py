"""The long part of a reservation, which all the elements of an array share."""

import functools
import hashlib
from typing import NamedTuple

from slotwise.common.dimensions import LABEL_PREFIX
from slotwise.remoteworkers.reservations_pb2 import Reservation

Constraints = tuple[tuple[str, tuple[str, ...]], ...]

_SHARED_FROM_BYTES = 512
"""A requirement shorter than this is cheaper to repeat than to look up."""


class Requirement(NamedTuple):
    """A reservation's request and constraints, stored once under their digest."""

    digest: str
    body: bytes
    """A `Reservation` with just those fields. Appended to the other fields, it gives the whole."""
    request: str
    constraints: Constraints


def label_of(key: str) -> str:
    """Returns the scheduler's label for a key. Other properties get a prefix, unlike dimensions."""
    return key.removeprefix(LABEL_PREFIX) if key.startswith(LABEL_PREFIX) else f"property:{key}"


def constraints_of(message: Reservation) -> Constraints:
    if not (constraints := message.constraints):
        return ()
    return tuple([(label_of(c.key), tuple(c.allowed_values)) for c in constraints])


@functools.lru_cache(maxsize=64)
def requirement_of(body: bytes) -> Requirement:
    message = Reservation.FromString(body)
    digest = hashlib.sha256(body).hexdigest()
    return Requirement(digest, body, message.demand.request, constraints_of(message))


def split_off(message: Reservation, size_bytes: int) -> Requirement | None:
    """Takes the requirement out of a message of that size, if it is long."""
    if size_bytes < _SHARED_FROM_BYTES:
        return None
    part = Reservation(constraints=message.constraints)
    if request := message.demand.request:
        part.demand.request = request
    body = part.SerializeToString()
    if len(body) < _SHARED_FROM_BYTES:
        return None
    message.ClearField("constraints")
    if request:
        message.demand.ClearField("request")
    return requirement_of(body)
