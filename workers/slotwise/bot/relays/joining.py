"""Obeying an instruction to join a relay."""

import asyncio
from contextlib import suppress

import grpc

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.relays.link import JoinCall, Link
from slotwise.bot.relays.relay import Relay
from slotwise.bot.relays.resumable_link import ResumableLink
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import bearer
from slotwise.v1.instructions_pb2 import Answer, Delivery
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame, RelayTarget
from slotwise.v1.relays_pb2_grpc import RelaysStub

_JOIN_SECONDS = 10.0


class RelayJoiner:
    def __init__(self, api: grpc.aio.Channel, settings: BotSettings) -> None:
        self._stub = RelaysStub(api)
        self._metadata = bearer(settings.token)
        self._running: set[asyncio.Task[None]] = set()
        self._resumable: dict[tuple[str, str], ResumableLink] = {}
        """By the attempt's token and the id that the client picked."""

    async def join(self, attempt: ClaimedAttempt, delivery: Delivery) -> Answer:
        """Calls the API, and answers as soon as the client's first frame has come."""
        call = self._stub.JoinRelay(metadata=self._metadata)
        join = BotFrame.Join(instruction_id=delivery.id, attempt_token=attempt.token)
        try:
            async with asyncio.timeout(_JOIN_SECONDS):
                # If the call has failed, reading says why.
                with suppress(grpc.RpcError, asyncio.InvalidStateError):
                    await call.write(BotFrame(join=join))
                first = await call.read()
        except grpc.aio.AioRpcError as error:
            return Answer(error=error.details() or "the bot's call failed")
        except TimeoutError:
            call.cancel()
            address = delivery.instruction.join_relay.api.address
            return Answer(error=f"the API at {address} did not answer; see SLOTWISE_PEER_ADDRESS")
        if not isinstance(first, ClientFrame):
            return Answer(error="the client has gone")
        if first.open.HasField("resumption"):
            self._start_or_resume(attempt, first.open, call)
        else:
            self._start(attempt, first.open, Link(call))
        return Answer()

    def _start_or_resume(
        self, attempt: ClaimedAttempt, target: RelayTarget, call: JoinCall
    ) -> None:
        key = attempt.token, target.resumption.id
        if link := self._resumable.get(key):
            link.resume(call, target.resumption.frames_received)
        elif target.resumption.frames_received:
            # The relay will only say that it is gone.
            self._start(attempt, target, Link(call))
        else:
            self._resumable[key] = link = ResumableLink(call, lambda: attempt.is_closed)
            self._start(attempt, target, link).add_done_callback(lambda _: self._resumable.pop(key))

    def _start(
        self, attempt: ClaimedAttempt, target: RelayTarget, link: Link
    ) -> asyncio.Task[None]:
        running = asyncio.create_task(Relay(attempt, target, link).run())
        self._running.add(running)
        running.add_done_callback(self._running.remove)
        running.add_done_callback(lambda _: link.break_off())
        return running
