"""The runner of real commands: it fetches inputs, hands over to a keeper, and stores results."""

import asyncio
import socket
from contextlib import suppress
from functools import partial
from typing import Any

from slotwise.bot.attempt import ClaimedAttempt, StopRequest
from slotwise.bot.files.custodian import Custodian
from slotwise.bot.files.layout import LayoutError
from slotwise.bot.files.task_caches import CacheLoan, loan_for
from slotwise.bot.files.transfers import FileTransfers, TransferError
from slotwise.bot.files.workdir import WorkDir
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.files.custody import remove_entry
from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.bot.keeper_control.handle import KeeperDiedError, KeeperHandle
from slotwise.bot.keeper_control.supply import KeeperSupply
from slotwise.bot.output import OutputBudget
from slotwise.bot.running.accounts import HostAccounts
from slotwise.bot.running.cores import CoreBook
from slotwise.bot.running.descriptors import DescriptorBudget
from slotwise.bot.running.plans import CommandPlan, Planner
from slotwise.bot.running.results import keeps_checkpoint, keeps_files, result_of
from slotwise.bot.running.shortage import ShortageGuard
from slotwise.bot.running.temporary import TemporaryFolders
from slotwise.bot.settings import BotSettings
from slotwise.v1.task_pb2 import Attempt

_CLIENT_SECONDS = 60.0


class CommandRunner:
    def __init__(
        self,
        settings: BotSettings,
        accounts: HostAccounts,
        work_dir: WorkDir,
        keepers: KeeperSupply,
        transfers: FileTransfers,
        descriptors: DescriptorBudget,
        temporary: TemporaryFolders,
        guard: ShortageGuard,
    ) -> None:
        self.work_dir = work_dir
        self._bot_name = settings.name
        self.accounts = accounts
        self._planner = Planner(settings, accounts, work_dir, temporary, guard)
        self._keepers = keepers
        self._transfers = transfers
        self._descriptors = descriptors
        self._guard = guard
        self._cores = CoreBook()

    async def run(self, attempt: ClaimedAttempt) -> Attempt:
        if attempt.record is not None:
            return await self._finish_recovered(attempt, attempt.record)
        if attempt.is_interactive and not await attempt.wait_for_relay(_CLIENT_SECONDS):
            message = f"no client came in {_CLIENT_SECONDS:.0f} s to give it its input"
            return (attempt.stop or StopRequest(Attempt.FAILED, message)).result()
        await self._descriptors.take_turn(attempt)
        return attempt.stop.result() if attempt.stop else await self._set_up_and_run(attempt)

    def recover(self, budget: OutputBudget) -> list[ClaimedAttempt]:
        """Returns the attempts that an earlier bot ran and did not deliver."""
        attempts = self.work_dir.outbox.recover(budget)
        self.work_dir.spare(
            {attempt.record["scratch_dir"] for attempt in attempts if attempt.record}
        )
        return attempts

    async def _set_up_and_run(self, attempt: ClaimedAttempt) -> Attempt:
        try:
            self.accounts.admit(attempt.task.user)
        except OSError as error:
            return _setup_failure(error)
        plan, request = self._planner.prepare(attempt)
        loan = loan_for(attempt.task, request.user) if plan.has_files else None
        is_lent = False
        try:
            if loan:
                with self.work_dir.staging(request.scratch_dir) as folder:
                    await self._transfers.fetch_inputs(attempt, folder)
                    if is_lent := not attempt.stop:
                        self.work_dir.caches.lend(loan, folder)
            keeper = await self._keepers.acquire(plan.account.sandbox)
            if attempt.client_input and not attempt.stop:
                await self._pass_client_on(keeper, *attempt.client_input)
        except (OSError, TransferError) as error:
            result = _setup_failure(error)
        except LayoutError as error:
            result = Attempt(state=Attempt.FAILED, message=str(error))
        else:
            if not attempt.stop:
                return await self._run_with(keeper, attempt, plan, request, loan)
            self._keepers.release(keeper)
        if loan and is_lent:
            await self.work_dir.caches.take_back(loan, request.scratch_dir)
        if plan.has_files:
            await asyncio.to_thread(remove_tree, request.scratch_dir)
        return attempt.stop.result() if attempt.stop else result

    async def _pass_client_on(
        self, keeper: KeeperHandle, tether: socket.socket, request: wire.StartProcess
    ) -> None:
        """Gives the keeper an interactive command's relay, just ahead of the command itself."""
        with suppress(OSError):
            if keeper.offer(tether, request):
                return
        await self._keepers.retire(keeper)
        raise OSError("the process that was to watch the command does not answer")

    async def trouble(self) -> str | None:
        self._keepers.end_idle()
        try:
            await self.work_dir.sweep()
            self.work_dir.try_writing()
            await self._keepers.retire(await self._keepers.start())
        except OSError as error:
            return str(error)
        return None

    async def _run_with(
        self,
        keeper: KeeperHandle,
        attempt: ClaimedAttempt,
        plan: CommandPlan,
        request: wire.RunCommand,
        loan: CacheLoan | None,
    ) -> Attempt:
        custodian = Custodian(attempt, request.outbox_path, keeper, self._keepers)
        keeper.tmp_dir = plan.account.on_host(request.tmp_dir)
        notices: list[str] = []
        if plan.cores_wanted:
            cores, notices = self._cores.lend(plan.cores_wanted)
            request = request._replace(cores=cores)
        attempt.on_stop, attempt.processes = custodian.stop_command, keeper
        self._guard.watch(attempt, keeper)
        try:
            ended = await keeper.run(request, attempt.output, attempt.early_messages)
        except KeeperDiedError as error:
            await custodian.retire_keeper()
            if loan:
                await self.work_dir.caches.take_back(loan, request.scratch_dir)
            self.work_dir.keep(request.scratch_dir)
            return (attempt.stop or StopRequest(Attempt.BOT_DIED, str(error))).result()
        finally:
            attempt.on_stop = attempt.processes = None
            self._guard.forget(attempt)
            self._cores.take_back(request.cores)
        attempt.command_ended = True
        custodian.write_down_soon()
        result = result_of(attempt, request, ended)
        if plan.account.sandbox:
            notices = self._planner.hidden_paths(attempt, plan, request) + notices
        if notices:
            result.notices.extend(notices)
        await self._store_files(attempt, keeper, request.user, ended, result)
        await self._leave_scratch(request, ended, loan, result)
        if ended.ending == wire.SETUP_FAILED:
            await custodian.retire_keeper()
        return result

    async def _finish_recovered(self, attempt: ClaimedAttempt, record: dict[str, Any]) -> Attempt:
        plan, request = self._planner.prepare(attempt)
        request = request._replace(scratch_dir=record["scratch_dir"])
        attempt.on_close.append(partial(remove_entry, request.outbox_path))
        ended = wire.CommandEnded(**record["ended"])
        attempt.stop = StopRequest(Attempt.BOT_DIED, f"bot {self._bot_name} died, and restarted")
        if "stop" in record:
            reason = Attempt.FromString(bytes.fromhex(record["stop"]))
            eviction = reason.eviction if reason.HasField("eviction") else None
            attempt.stop = StopRequest(reason.state, reason.message, eviction)
        result = result_of(attempt, request, ended)
        if ended.collected or ended.checkpoint or ended.checkpoint_error:
            keeper = await self._keepers.acquire_patiently(plan.account.sandbox)
            await self._store_files(attempt, keeper, request.user, ended, result)
            self._keepers.release(keeper)
        await self._leave_scratch(request, ended, loan_for(attempt.task, request.user), result)
        return result

    async def _store_files(
        self,
        attempt: ClaimedAttempt,
        keeper: KeeperHandle,
        user: wire.User,
        ended: wire.CommandEnded,
        result: Attempt,
    ) -> None:
        if (ended.checkpoint or ended.checkpoint_error) and keeps_checkpoint(attempt, result):
            try:
                if ended.checkpoint_error:
                    raise TransferError(ended.checkpoint_error)
                await self._transfers.save_checkpoint(attempt, keeper, user, ended)
                result.saved_checkpoint = True
            except TransferError as error:
                result.notices.append(f"its checkpoint was not saved: {error}")
        if ended.collected and keeps_files(result):
            await self._transfers.store_collected(attempt, keeper, user, ended, result)

    async def _leave_scratch(
        self,
        request: wire.RunCommand,
        ended: wire.CommandEnded,
        loan: CacheLoan | None,
        result: Attempt,
    ) -> None:
        """Comes after the files are stored, since a task may collect from a cache."""
        if loan:
            await self.work_dir.caches.take_back(loan, request.scratch_dir)
            result.notices.extend(loan.notices)
        if ended.left_scratch:
            self.work_dir.keep(request.scratch_dir)


def _setup_failure(error: Exception) -> Attempt:
    return Attempt(state=Attempt.SETUP_FAILED, message=f"the bot cannot set up: {error}")
