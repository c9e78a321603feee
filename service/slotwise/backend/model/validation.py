"""Refusing bad messages before they reach the leader's memory."""

import functools
import re

from slotwise.common.errors import quoted
from slotwise.common.ids import instance_name
from slotwise.common.units import MAX_AMOUNT, MAX_DURATION_SECONDS
from slotwise.farmfile.model import MAX_DEVICE_UNITS, Farm
from slotwise.remoteworkers import bots_pb2, reservations_pb2
from slotwise.request.grammar import check_length
from slotwise.request.model import Request
from slotwise.request.resolve import slot_ranges
from slotwise.scheduler.events import Shape
from slotwise.server.checks import check_duration, check_time
from slotwise.server.errors import invalid, reading

MAX_MESSAGE_KIB = 256
"""The size limit for a reservation, and for a bot's description of itself."""
MAX_RESULT_BYTES = 1024 * 1024
MAX_CAPACITIES = 256
MAX_LEASES = 100_000
MAX_NAME_LENGTH = 255
MAX_MESSAGE_LENGTH = 2000

_ID = re.compile(rf"[!-.0-~]{{1,{MAX_NAME_LENGTH}}}")


def check_parent(pool: str, parent: str) -> None:
    if parent != instance_name(pool):
        raise invalid("parent", f"this backend serves {instance_name(pool)}, not {quoted(parent)}")


def reservation_id(prefix: str, name: str, field: str = "name") -> str:
    if name.startswith(prefix) and _ID.fullmatch(name, len(prefix)):
        return name[len(prefix) :]
    raise invalid(
        field,
        f"{quoted(name)} must be {prefix} and then 1 to {MAX_NAME_LENGTH} ASCII characters, "
        "with no space or slash",
    )


def check_size(field: str, size_bytes: int) -> None:
    if size_bytes > MAX_MESSAGE_KIB * 1024:
        raise invalid(field, f"it is over the limit of {MAX_MESSAGE_KIB} KiB")


def check_name(field: str, text: str) -> None:
    if len(text) > MAX_NAME_LENGTH or not text.isprintable():
        raise invalid(field, f"must be at most {MAX_NAME_LENGTH} printable characters")


def check_reservation(message: reservations_pb2.Reservation) -> None:
    """Checks the fields that are not part of the shape, which `ShapeChecker` checks."""
    for name in ("queuing_timeout", "execution_timeout", "match_timeout"):
        if message.HasField(name):
            check_duration(getattr(message, name), f"reservation.{name}")
    if message.HasField("expire_time"):
        check_time(message.expire_time, "reservation.expire_time")
    demand = message.demand
    check_time(demand.queue_time, "reservation.demand.queue_time")
    if demand.HasField("begin_time"):
        check_time(demand.begin_time, "reservation.demand.begin_time")
    if demand.array_throttle < 0 or demand.backoffs < 0:
        raise invalid("reservation.demand", "array_throttle and backoffs can't be negative")
    check_name("reservation.demand.task_id", demand.task_id)
    check_name("reservation.demand.array_id", demand.array_id)


class ShapeChecker:
    """Checks each shape once against one farm."""

    def __init__(self, farm: Farm) -> None:
        self._farm = farm
        self.check = functools.lru_cache(maxsize=4096)(self._check)

    def _check(self, shape: Shape, field: str) -> None:
        check_name(f"{field}.user", shape.user)
        if not 0 <= shape.time_limit_ms <= MAX_DURATION_SECONDS * 1000:
            raise invalid(f"{field}.time_limit", "must be from zero to 100 years")
        if not all(values for _, values in shape.constraints):
            raise invalid("reservation.constraints", "each needs at least one allowed value")
        with reading(f"{field}.queue"):
            self._farm.require_queue(shape.namespace, shape.queue)
        with reading(f"{field}.request"):
            check_length(shape.request)

    def check_request(self, shape: Shape, parsed: Request | str, field: str) -> None:
        """Checks the shape's request, once it has been parsed. A string is the parser's error."""
        if isinstance(parsed, str):
            raise invalid(f"{field}.request", parsed)
        with reading(f"{field}.request"):
            slot_ranges(parsed, shape.min_slots, shape.max_slots, self._farm)


def check_bot_id(bot_id: str) -> None:
    if not bot_id:
        raise invalid("bot_session.bot_id", "must be set")
    check_name("bot_session.bot_id", bot_id)


def check_description(session: bots_pb2.BotSession, farm: Farm) -> None:
    check_name("bot_session.version", session.version)
    worker, field = session.worker, "bot_session.worker"
    check_size(field, worker.ByteSize())
    if len(worker.capacities) > MAX_CAPACITIES:
        raise invalid(f"{field}.capacities", f"at most {MAX_CAPACITIES} are allowed")
    for resource, amount in worker.capacities.items():
        check_name(f"{field}.capacities", resource)
        # A farm file may lift this limit, but may not shut out a bot that could join without it.
        most = MAX_DEVICE_UNITS if resource == "gpu" and farm.is_device(resource) else MAX_AMOUNT
        if not resource or not 0 <= amount <= most:
            problem = f"{quoted(resource)} needs a name and an amount from 0 to {most:,}"
            raise invalid(f"{field}.capacities", problem)
