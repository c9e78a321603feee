"""The Admin service."""

from collections.abc import AsyncIterator
from contextlib import suppress

from google.protobuf.empty_pb2 import Empty

from slotwise.api.heavy import heavy
from slotwise.backend import invariants as backend_invariants
from slotwise.blobs import upkeep
from slotwise.common.errors import InputError
from slotwise.common.ids import DEFAULT
from slotwise.pushqueue.store import dead_letters
from slotwise.server import tokens
from slotwise.server.errors import reading, unavailable
from slotwise.server.rpc import READERS, Call, allow
from slotwise.server.tokens import Authenticator, Role
from slotwise.tasks.checks import check_text
from slotwise.tasks.queries.finder import page_position, page_size
from slotwise.tasks.queries.status import GetPoolUsage, farm_status
from slotwise.tasks.queries.usage import report_usage
from slotwise.tasks.rules import RulesCache
from slotwise.tasks.store import invariants as service_invariants
from slotwise.tasks.store.pools import find_leader
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.retrier import Retrier
from slotwise.v1 import admin_pb2


class AdminService:
    def __init__(
        self,
        store: TaskStore,
        authenticator: Authenticator,
        retrier: Retrier,
        get_usage: GetPoolUsage,
        rules: RulesCache,
    ) -> None:
        self._database = store.database
        self._blobs = store.blobs
        self._authenticator = authenticator
        self._retrier = retrier
        self._get_pool_usage = get_usage
        self._rules = rules

    @allow(*Role)
    async def find_backend(
        self, request: admin_pb2.FindBackendRequest, call: Call
    ) -> admin_pb2.Backend:
        pool = request.pool or DEFAULT
        with reading("pool"):
            check_text(pool)
        if backend := await find_leader(self._database, pool):
            return backend
        raise unavailable(f"no backend leads the pool {pool} just now")

    @allow(*Role)
    async def get_caller(self, request: Empty, call: Call) -> admin_pb2.Token:
        caller = call.caller
        return admin_pb2.Token(
            id=caller.token_id, name=caller.name, role=caller.role, namespaces=caller.namespaces
        )

    @allow(*READERS)
    async def get_status(self, request: Empty, call: Call) -> admin_pb2.FarmStatus:
        return await farm_status(self._blobs, self._get_pool_usage, call.caller)

    @allow(*READERS)
    @heavy
    async def get_usage(self, request: admin_pb2.GetUsageRequest, call: Call) -> admin_pb2.Usage:
        return await report_usage(self._database, request, call.caller)

    @allow(*READERS)
    async def list_channels(
        self, request: admin_pb2.ListChannelsRequest, call: Call
    ) -> admin_pb2.ListChannelsResponse:
        with reading("pool"):
            check_text(request.pool)
        reply = admin_pb2.ListChannelsResponse()
        rules = await self._rules.of_pool(request.pool or DEFAULT)
        for name, channel in rules.farm.notify.items():
            listed = reply.channels.add(name=name, domains=channel.domains)
            if channel.domains:
                with suppress(InputError):
                    listed.default_address = channel.address_for(call.caller.name)
        return reply

    @allow()
    async def check_state(self, request: Empty, call: Call) -> admin_pb2.CheckStateResponse:
        reply = admin_pb2.CheckStateResponse()
        for check in (service_invariants.check, backend_invariants.check):
            for name, violations in (await check(self._database)).items():
                reply.invariants.add(name=name, violations=violations)
        for name, violations in (await upkeep.check(self._blobs)).items():
            reply.invariants.add(name=name, violations=violations)
        return reply

    @allow()
    async def move_to_store(
        self, request: Empty, call: Call
    ) -> AsyncIterator[admin_pb2.MoveToStoreProgress]:
        moved_bytes = 0
        async for size_bytes in upkeep.move_to_objects(self._blobs):
            moved_bytes += size_bytes
            yield admin_pb2.MoveToStoreProgress(moved_bytes=moved_bytes)

    @allow()
    async def create_token(
        self, request: admin_pb2.CreateTokenRequest, call: Call
    ) -> admin_pb2.Token:
        return await tokens.create_token(self._database, request.token)

    @allow()
    async def list_tokens(self, request: Empty, call: Call) -> admin_pb2.ListTokensResponse:
        return admin_pb2.ListTokensResponse(tokens=await tokens.list_tokens(self._database))

    @allow()
    async def revoke_token(
        self, request: admin_pb2.RevokeTokenRequest, call: Call
    ) -> admin_pb2.Token:
        token = await tokens.revoke_token(self._database, request.id)
        self._authenticator.distrust()
        return token

    @allow()
    async def list_dead_letters(
        self, request: admin_pb2.ListDeadLettersRequest, call: Call
    ) -> admin_pb2.ListDeadLettersResponse:
        size, before = page_size(request.page_size), page_position(request.page_token)
        letters = await dead_letters.list_dead_letters(self._database, size + 1, before or None)
        next_page = str(letters[size - 1].id) if len(letters) > size else ""
        return admin_pb2.ListDeadLettersResponse(
            dead_letters=letters[:size], next_page_token=next_page
        )

    @allow()
    async def retry_dead_letter(
        self, request: admin_pb2.RetryDeadLetterRequest, call: Call
    ) -> admin_pb2.RetryDeadLetterResponse:
        new_task_id = await self._retrier.retry_dead_letter(request.id, call.caller)
        return admin_pb2.RetryDeadLetterResponse(new_task_id=new_task_id)
