"""The Admin service."""

from datetime import timedelta

from google.protobuf.empty_pb2 import Empty
from sqlalchemy import func, literal, select

from slotwise.api.health import GetPoolUsage, farm_status
from slotwise.api.heavy import heavy
from slotwise.backend import invariants as backend_invariants
from slotwise.common.ids import DEFAULT, INDEX_BITS, format_task_id
from slotwise.db.schema.tasks import attempt, task
from slotwise.pushqueue.store import dead_letters
from slotwise.server import tokens
from slotwise.server.errors import not_found, reading, unavailable
from slotwise.server.rpc import READERS, Call, allow
from slotwise.server.tokens import Authenticator, Role
from slotwise.tasks.queries.finder import page_position, page_size
from slotwise.tasks.queries.views import read_views
from slotwise.tasks.store import invariants as service_invariants
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.retrier import Retrier
from slotwise.tasks.submit.validation import check_duration, check_text
from slotwise.v1 import admin_pb2
from slotwise.v1.tasks_pb2 import RetryTaskRequest

_DEFAULT_USAGE_PERIOD = timedelta(days=30)


class AdminService:
    def __init__(
        self,
        store: TaskStore,
        authenticator: Authenticator,
        retrier: Retrier,
        get_usage: GetPoolUsage,
    ) -> None:
        self._store = store
        self._database = store.database
        self._authenticator = authenticator
        self._retrier = retrier
        self._get_pool_usage = get_usage

    @allow(*Role)
    async def find_backend(
        self, request: admin_pb2.FindBackendRequest, call: Call
    ) -> admin_pb2.Backend:
        pool = request.pool or DEFAULT
        with reading("pool"):
            check_text(pool)
        rows = await self._database.rows(
            "SELECT address, epoch FROM leader WHERE pool = %s AND expires_at > now()", pool
        )
        if not rows:
            raise unavailable(f"no backend leads the pool {pool} just now")
        return admin_pb2.Backend(pool=pool, address=rows[0][0], epoch=rows[0][1], alive=True)

    @allow(*Role)
    async def get_caller(self, request: Empty, call: Call) -> admin_pb2.Token:
        caller = call.caller
        return admin_pb2.Token(
            id=caller.token_id, name=caller.name, role=caller.role, namespaces=caller.namespaces
        )

    @allow(*READERS)
    async def get_status(self, request: Empty, call: Call) -> admin_pb2.FarmStatus:
        return await farm_status(self._database, self._get_pool_usage, call.caller)

    @allow(*READERS)
    @heavy
    async def get_usage(self, request: admin_pb2.GetUsageRequest, call: Call) -> admin_pb2.Usage:
        with reading("since"):
            check_duration(request.since)
        period = request.since.ToTimedelta() or _DEFAULT_USAGE_PERIOD
        start = func.now() - period
        ran = func.extract("epoch", attempt.c.ended_at - func.greatest(attempt.c.started_at, start))
        group = (attempt.c.user_name, attempt.c.queue)
        query = (
            select(*group, func.sum(attempt.c.slots * func.greatest(ran, 0)) / 3600, func.count())
            .where(attempt.c.ended_at > start)
            .group_by(*group)
            .order_by(*group)
        )
        if call.caller.namespaces:
            query = query.join_from(
                attempt, task, task.c.id == attempt.c.key.op(">>")(literal(INDEX_BITS))
            )
            query = query.where(task.c.namespace.in_(call.caller.namespaces))
        usage = admin_pb2.Usage()
        for user, queue, hours, count in await self._database.report(query):
            usage.rows.add(user=user, queue=queue, slot_hours=float(hours), attempts=count)
        return usage

    @allow()
    async def check_state(self, request: Empty, call: Call) -> admin_pb2.CheckStateResponse:
        reply = admin_pb2.CheckStateResponse()
        for check in (service_invariants.check, backend_invariants.check):
            for name, violations in (await check(self._database)).items():
                reply.invariants.add(name=name, violations=violations)
        return reply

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
        letter = await dead_letters.get_dead_letter(self._database, request.id)
        if letter is None:
            raise not_found("id", f"there is no dead letter {request.id}")
        key = letter.task_key
        view = (await read_views(self._store, [key])).get(key) if key else None
        if view is None or view.live:
            await dead_letters.requeue_dead_letter(self._database, request.id)
            return admin_pb2.RetryDeadLetterResponse()
        again = RetryTaskRequest(
            id=format_task_id(view.key), request_id=f"dead letter {request.id}"
        )
        retried = await self._retrier.retry(again, call.caller)
        await dead_letters.delete_dead_letter(self._database, request.id)
        return admin_pb2.RetryDeadLetterResponse(new_task_id=retried.tasks[0].id)
