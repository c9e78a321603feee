"""Bringing a client's call and a bot's call together."""

import asyncio
import secrets
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from pathlib import Path

from slotwise.db.database import Database
from slotwise.instructions import store
from slotwise.instructions.instructor import Instructor
from slotwise.instructions.members import Member
from slotwise.relays.junction import Junction, exchange
from slotwise.relays.peers import pass_to_peer
from slotwise.server.errors import failed_precondition, unavailable
from slotwise.v1.instructions_pb2 import ApiLocation, Instruction, JoinRelay
from slotwise.v1.relays_pb2 import BotFrame, ClientFrame

_JOIN_SECONDS = 20.0


class Switchboard:
    def __init__(self, database: Database, instructor: Instructor, tls_ca: Path | None) -> None:
        self._database = database
        self._instructor = instructor
        self._tls_ca = tls_ca
        self._awaiting_bots: dict[str, Junction] = {}
        self.location = ApiLocation()
        """Where this API is, which is known once it listens."""

    async def open(
        self, member: Member, first: ClientFrame, rest: AsyncIterator[ClientFrame]
    ) -> AsyncGenerator[BotFrame]:
        """Serves a client's call."""
        junction = Junction()
        await junction.to_bot.put(first)
        has_client_finished = asyncio.Event()

        async def sent() -> AsyncIterator[ClientFrame]:
            try:
                async for frame in rest:
                    yield frame
            finally:
                has_client_finished.set()

        try:
            await self._summon(member, junction)
            async with aclosing(exchange(sent(), junction.to_bot, junction.to_client)) as frames:
                async for frame in frames:
                    yield frame
                    # The client of a resumable relay has yet to say that it got this.
                    if frame.HasField("end") and not first.open.HasField("resumption"):
                        # A client whose write fails because the call is over loses unread frames.
                        await has_client_finished.wait()
                        return
        finally:
            junction.to_bot.close()
        raise unavailable(f"the connection to the bot {member.bot} was lost")

    async def _summon(self, member: Member, junction: Junction) -> None:
        """Returns once the member's bot has joined."""
        relay_id = secrets.token_hex(16)
        instruction = Instruction(join_relay=JoinRelay(relay_id=relay_id, api=self.location))
        self._awaiting_bots[relay_id] = junction
        try:
            (answer,) = await self._instructor.ask([member], instruction, _JOIN_SECONDS)
        finally:
            self._awaiting_bots.pop(relay_id, None)
        if answer is None:
            raise unavailable(f"the bot {member.bot} did not answer in {_JOIN_SECONDS:.0f} s")
        if answer.error:
            raise unavailable(answer.error)

    async def join(
        self, first: BotFrame, rest: AsyncIterator[BotFrame], token: str
    ) -> AsyncGenerator[ClientFrame]:
        """Gives the replies to a bot's call, from here or from the API that has the client's."""
        join = first.join
        # Only the stored instruction says where to call, so a bot can't point an API elsewhere.
        instruction = await store.read(self._database, join.instruction_id, join.attempt_token)
        wanted = (instruction or Instruction()).join_relay
        if junction := self._awaiting_bots.pop(wanted.relay_id, None):
            return exchange(rest, junction.to_client, junction.to_bot)
        if not wanted.relay_id or join.passed_on:
            raise failed_precondition("the client has gone, or SLOTWISE_PEER_ADDRESS is wrong")
        join.passed_on = True
        return pass_to_peer(wanted.api, self._tls_ca, token, first, rest)
