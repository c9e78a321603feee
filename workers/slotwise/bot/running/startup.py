"""Opening a runner: its folder, what an earlier bot left there, and its first keeper."""

import asyncio
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing

import grpc
import structlog

from slotwise.bot.cgroups import claim_cgroup
from slotwise.bot.container_runtimes import find_runtimes
from slotwise.bot.files.deleted_tasks import erase_deleted_forever
from slotwise.bot.files.input_cache import InputCache
from slotwise.bot.files.outbox import Outbox
from slotwise.bot.files.transfers import FileTransfers
from slotwise.bot.files.workdir import WorkDir
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.marks import signal_marked
from slotwise.bot.keeper_control.supply import KeeperSupply, kill_all
from slotwise.bot.keeper_control.task_fields import task_defaults
from slotwise.bot.running.accounts import HostAccounts
from slotwise.bot.running.descriptors import DescriptorBudget
from slotwise.bot.running.environment import inherited_environment, keeper_environment
from slotwise.bot.running.runner import CommandRunner
from slotwise.bot.running.shortage import ShortageGuard
from slotwise.bot.running.temporary import TemporaryFolders
from slotwise.bot.settings import BotSettings

log = structlog.get_logger()

_KEEPERS_EXIT_SECONDS = 5.0
_MAX_KEEPERS_WAIT_SECONDS = 300.0


async def _wait_for_earlier_keepers(outbox: Outbox, marks: range) -> None:
    """Waits for the last bot's keepers, which may be hashing files or waiting for disk space."""
    if await outbox.wait_for_keepers(1):
        return
    log.warning("waiting for the last bot's keepers", unwritten=sorted(outbox.unwritten_ids()))
    signal_marked(marks, signal.SIGCONT)
    while not await outbox.wait_for_keepers(_MAX_KEEPERS_WAIT_SECONDS) and outbox.unwritten_ids():
        log.warning("results are waiting for room on the disk", folder=str(outbox.path))


@asynccontextmanager
async def open_runner(settings: BotSettings, api: grpc.aio.Channel) -> AsyncIterator[CommandRunner]:
    """Yields a runner, after ending whatever an earlier bot of this name left running."""
    accounts = HostAccounts(settings)
    async with AsyncExitStack() as stack:
        work_dir = stack.enter_context(closing(WorkDir(settings)))
        if accounts.changes_user:
            work_dir.check_only_root_can_move()
        marks = await work_dir.lock()
        await _wait_for_earlier_keepers(work_dir.outbox, marks)
        await kill_all(marks)
        descriptors = DescriptorBudget()
        temporary = TemporaryFolders(marks)
        await temporary.remove_leftovers()
        keeper_settings = wire.KeeperSettings(
            keeper_environment(settings.token),
            claim_cgroup(),
            descriptors.original_limit,
            task_defaults(),
            outbox=str(work_dir.outbox.path),
            container_runtimes=find_runtimes(settings),
            command_env=inherited_environment(settings, trusted=False),
            trusted_env=inherited_environment(settings, trusted=True),
            tls_ca=settings.tls_ca.read_bytes() if settings.tls_ca else b"",
        )
        guard = ShortageGuard()
        stack.callback(asyncio.create_task(guard.watch_forever()).cancel)
        keepers = KeeperSupply(keeper_settings, marks)
        stack.push_async_callback(work_dir.outbox.wait_for_keepers, _KEEPERS_EXIT_SECONDS)
        stack.callback(keepers.close)
        stack.callback(asyncio.create_task(work_dir.sweep_forever()).cancel)
        erasing = erase_deleted_forever(work_dir, api, settings.token)
        stack.callback(asyncio.create_task(erasing).cancel)
        await accounts.open(work_dir, keepers)
        keepers.release(await keepers.start())
        cache = await asyncio.to_thread(InputCache, work_dir.path / "inputs")
        stack.callback(asyncio.create_task(cache.trim_forever()).cancel)
        transfers = FileTransfers(api, settings.token, descriptors.downloads, cache)
        yield CommandRunner(
            settings, accounts, work_dir, keepers, transfers, descriptors, temporary, guard
        )
