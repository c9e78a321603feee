"""The API role."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from slotwise.api.metrics import StateMetrics
from slotwise.api.services import Services
from slotwise.api.settings import ApiSettings
from slotwise.db.database import watched_database
from slotwise.db.migrate import wait_for_schema
from slotwise.relays.peers import own_location
from slotwise.server.metrics import serve_metrics
from slotwise.server.roll_call import Presence
from slotwise.server.rpc import RpcServer
from slotwise.server.turns import favour_event_loop

FrontEnd = Callable[[ApiSettings, Services], AbstractAsyncContextManager[None]]
"""A server that runs in the API's process and calls its services, as the dashboard does."""


@asynccontextmanager
async def listening(settings: ApiSettings, services: Services) -> AsyncIterator[int]:
    """Serves gRPC for the length of the block, and gives the port."""
    server = RpcServer(settings, services.authenticator, services.database.storage)
    for descriptor, servicer in services.servicers.items():
        server.add(descriptor, servicer)
    port = await server.start()
    services.switchboard.location = own_location(settings, settings.peer_address, port)
    presence = Presence(services.database, services.listener)
    jobs = (presence, services.listener, services.watcher, services.courier)
    background = [asyncio.create_task(job.run()) for job in jobs]
    if settings.metrics_listen:
        background.append(asyncio.create_task(StateMetrics(services.database).run()))
    try:
        yield port
    finally:
        services.courier.close()
        await server.stop()
        for task in background:
            task.cancel()
        await asyncio.gather(*background, return_exceptions=True)
        await services.leaders.close()


async def serve(settings: ApiSettings, front_end: FrontEnd, stop: asyncio.Event) -> None:
    favour_event_loop()
    async with watched_database(settings.database_url) as database:
        if await wait_for_schema(database, stop):
            serve_metrics(settings)
            services = Services(settings, database)
            async with front_end(settings, services), listening(settings, services):
                await stop.wait()
