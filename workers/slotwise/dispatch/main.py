"""The worker role."""

import asyncio
from contextlib import AsyncExitStack
from functools import partial

import structlog

from slotwise.common.channels import open_async_channel
from slotwise.db.database import Database, watched_database
from slotwise.db.migrate import wait_for_schema
from slotwise.db.notifications import Listener
from slotwise.dispatch import follow_ups, retention
from slotwise.dispatch.backends import Backends
from slotwise.dispatch.cancel import cancel
from slotwise.dispatch.clock import clock_watch
from slotwise.dispatch.dispatcher import Dispatcher
from slotwise.dispatch.enqueue import enqueue
from slotwise.dispatch.notices.notifier import Notifier
from slotwise.dispatch.reconcile import Reconciler
from slotwise.dispatch.reports import Warnings
from slotwise.dispatch.retime import retime
from slotwise.dispatch.settings import WorkerSettings
from slotwise.dispatch.slices import Slices
from slotwise.dispatch.sweeper import Sweeper
from slotwise.pushqueue.consumer import Consumer, Handler
from slotwise.pushqueue.items import Kind
from slotwise.server.chores import HEARTBEAT, keep_doing
from slotwise.server.metrics import serve_metrics
from slotwise.tasks.rules import RulesCache
from slotwise.tasks.store.tasks import TaskStore

log = structlog.get_logger()


class Worker:
    """The parts of the role, wired together."""

    def __init__(self, settings: WorkerSettings, database: Database) -> None:
        self._database = database
        self._listener = Listener(settings.database_url)
        self._api = open_async_channel(settings.server, settings.tls_ca)
        self._backends = backends = Backends(database, self._listener, settings)
        store = TaskStore(database, settings.store_url)
        slices, warnings = Slices(self._api, settings.token), Warnings()
        reconciler = Reconciler(store, backends, slices, warnings)
        handlers: dict[str, Handler] = {
            Kind.ENQUEUE: partial(enqueue, store, backends, slices),
            Kind.CANCEL: partial(cancel, backends),
            Kind.RETIME: partial(retime, backends),
            Kind.RECONCILE: reconciler.handle,
            Kind.EXPAND: partial(follow_ups.expand, store),
            Kind.ALIGN: partial(follow_ups.align, store),
            Kind.REMAP: partial(follow_ups.remap, store),
            Kind.RESOLVE: partial(follow_ups.resolve, store),
            Kind.NOTICE: Notifier(RulesCache(database, self._listener)).handle,
            Kind.WAKE: partial(follow_ups.wake, store),
        }
        self.handle = Dispatcher(handlers, warnings).handle
        self.sweeper = Sweeper(
            store, backends, slices, reconciler, warnings, settings.sweep_interval
        )
        self._chores = [
            *self.sweeper.chores(),
            *retention.chores(store, settings.retention),
            clock_watch(database),
            HEARTBEAT,
        ]
        self._consumer = Consumer(database, self._listener, self.handle, settings.queue_lease)

    async def run(self, stop: asyncio.Event) -> None:
        async with asyncio.TaskGroup() as group:
            background = [
                group.create_task(self._listener.run()),
                group.create_task(self._backends.follow_leaders()),
                *(group.create_task(keep_doing(self._database, one)) for one in self._chores),
            ]
            await self._consumer.run(stop)
            for task in background:
                task.cancel()

    async def close(self) -> None:
        await self._backends.close()
        await self._api.close()


async def serve(settings: WorkerSettings, stop: asyncio.Event) -> None:
    async with AsyncExitStack() as stack:
        database = await stack.enter_async_context(watched_database(settings.database_url))
        if await wait_for_schema(database, stop):
            serve_metrics(settings)
            worker = Worker(settings, database)
            stack.push_async_callback(worker.close)
            log.info("working", server=settings.server)
            await worker.run(stop)
