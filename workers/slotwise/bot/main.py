"""The bot as a program."""

import asyncio
import signal
from contextlib import AsyncExitStack
from dataclasses import replace

from slotwise.bot.addresses import own_address
from slotwise.bot.host import detect_worker
from slotwise.bot.instructions.handlers import handlers
from slotwise.bot.instructions.inbox import Inbox
from slotwise.bot.keeper.tree import PR_SET_DUMPABLE, prctl
from slotwise.bot.output import OutputBudget
from slotwise.bot.protocol.session import BotLoop
from slotwise.bot.running.startup import open_runner
from slotwise.bot.settings import BotSettings
from slotwise.common.channels import open_async_channel


async def serve(settings: BotSettings, stop: asyncio.Event) -> None:
    """Runs a bot. `stop` drains it; a SIGTERM after that, or any SIGINT, evicts its tasks."""
    # Otherwise a command of the same user could read the token in /proc.
    prctl(PR_SET_DUMPABLE, 0)
    if not settings.address:
        settings = replace(settings, address=own_address(settings.server))
    worker = detect_worker(settings)
    async with (
        open_async_channel(settings.server, settings.tls_ca) as api,
        AsyncExitStack() as stack,
    ):
        # Opening waits for an earlier bot's keepers, and a signal must be able to end that wait.
        opening = asyncio.create_task(stack.enter_async_context(open_runner(settings, api)))
        stopping = asyncio.create_task(stop.wait())
        stopping.add_done_callback(lambda _: opening.cancel())
        await asyncio.wait([opening])
        stopping.cancel()
        if stop.is_set():
            return
        runner = opening.result()
        runner.accounts.advertise_in(worker)
        runner.work_dir.caches.advertise_in(worker)
        budget = OutputBudget()
        bot = BotLoop(settings, api, worker, runner, budget)
        bot.resume(runner.recover(budget))

        async def drain_when_stopped() -> None:
            await stop.wait()
            bot.drain()

        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, bot.evict)
        loop.add_signal_handler(
            signal.SIGTERM, lambda: bot.evict() if stop.is_set() else stop.set()
        )
        drainer = asyncio.create_task(drain_when_stopped())
        inbox = Inbox(api, settings, bot.attempts, handlers(api, settings))
        obeying = asyncio.create_task(inbox.run())
        try:
            await bot.run()
        finally:
            drainer.cancel()
            obeying.cancel()
