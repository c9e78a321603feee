"""The instructions that act on an attempt's processes: signals, its clock, and measuring."""

import asyncio

from slotwise.bot.attempt import ClaimedAttempt, StopRequest
from slotwise.bot.keeper import wire
from slotwise.v1.instructions_pb2 import Answer, Delivery
from slotwise.v1.scheduling_pb2 import Eviction
from slotwise.v1.task_pb2 import Attempt

_MEASURE_SECONDS = 2.0


async def send_signal(attempt: ClaimedAttempt, delivery: Delivery) -> Answer:
    signal = delivery.instruction.send_signal
    # A member that only holds its host has no command to come, so there is none to keep it for.
    if attempt.processes or not attempt.stands_by:
        _tell(attempt, wire.SignalCommand(signal.name, signal.first_process_only))
    return Answer()


async def set_clock(attempt: ClaimedAttempt, delivery: Delivery) -> Answer:
    clock = delivery.instruction.set_clock
    limit, most = (one.ToNanoseconds() / 1e9 for one in (clock.time_limit, clock.max_suspension))
    _tell(attempt, wire.SetClock(clock.suspended, limit, most))
    return Answer()


async def requeue(attempt: ClaimedAttempt, delivery: Delivery) -> Answer:
    message = delivery.instruction.requeue.message
    eviction = Eviction(cause=Eviction.REQUEUED, message=message)
    attempt.request_stop(StopRequest(Attempt.EVICTED, message, eviction))
    return Answer()


async def measure(attempt: ClaimedAttempt, delivery: Delivery) -> Answer:
    answer = Answer()
    if attempt.processes:
        try:
            async with asyncio.timeout(_MEASURE_SECONDS):
                use = await attempt.processes.measure()
        except TimeoutError:
            return Answer(error="the command could not be measured in time")
        answer.use.memory_bytes = use.memory_bytes
        answer.use.peak_memory_bytes = use.peak_memory_bytes
        answer.use.cpu_time.FromNanoseconds(round(use.cpu_seconds * 1e9))
    return answer


def _tell(attempt: ClaimedAttempt, message: wire.ControlMessage) -> None:
    if attempt.processes:
        attempt.processes.tell(message)
    else:
        attempt.early_messages.append(message)
