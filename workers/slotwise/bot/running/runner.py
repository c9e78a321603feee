"""The runner of real commands: it fetches inputs, hands over to a keeper, and stores results."""

import asyncio
import os
from contextlib import suppress
from functools import partial
from typing import Any

from slotwise.bot.attempt import ClaimedAttempt, StopRequest
from slotwise.bot.files.custodian import Custodian
from slotwise.bot.files.layout import LayoutError
from slotwise.bot.files.outbox import ticket_of
from slotwise.bot.files.task_caches import CacheLoan, loan_for
from slotwise.bot.files.transfers import FileTransfers, TransferError
from slotwise.bot.files.workdir import WorkDir
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.errors import MAX_PATH_SHOWN
from slotwise.bot.keeper.files.custody import remove_entry
from slotwise.bot.keeper.files.removal import remove_tree
from slotwise.bot.keeper_control.handle import KeeperDiedError, KeeperHandle
from slotwise.bot.keeper_control.supply import KeeperSupply
from slotwise.bot.keeper_control.task_fields import task_fields
from slotwise.bot.output import OutputBudget
from slotwise.bot.running.accounts import HostAccounts
from slotwise.bot.running.cores import CoreBook
from slotwise.bot.running.descriptors import DescriptorBudget
from slotwise.bot.running.environment import task_environment, task_files
from slotwise.bot.running.launchers import launcher_files
from slotwise.bot.running.results import keeps_checkpoint, keeps_files, result_of
from slotwise.bot.running.shortage import ShortageGuard
from slotwise.bot.running.templates import AttemptFacts
from slotwise.bot.running.temporary import TemporaryFolders
from slotwise.bot.settings import SUBMITTER, BotSettings
from slotwise.common.errors import quoted
from slotwise.common.scratch import has_own_files
from slotwise.v1.task_pb2 import Attempt, Task

# What a command leaves behind may be about to finish, like the `tee` of `cmd > >(tee log)`.
_STRAGGLER_SECONDS = 10.0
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
        self._may_be_root = settings.user != SUBMITTER
        self._keepers = keepers
        self._transfers = transfers
        self._descriptors = descriptors
        self._temporary = temporary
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
        request = self._request(attempt)
        has_files, loan = has_own_files(attempt.task), loan_for(attempt.task, request.user)
        is_lent = False
        try:
            if has_files:
                with self.work_dir.staging(request.scratch_dir) as folder:
                    await self._transfers.fetch_inputs(attempt, folder)
                    if is_lent := not attempt.stop:
                        self.work_dir.caches.lend(loan, folder)
            keeper = await self._keepers.acquire(self.accounts.of(attempt.task.user).sandbox)
            await self._pass_client_on(keeper, attempt)
        except (OSError, TransferError) as error:
            result = _setup_failure(error)
        except LayoutError as error:
            result = Attempt(state=Attempt.FAILED, message=str(error))
        else:
            if not attempt.stop:
                return await self._run_with(keeper, attempt, request, loan)
            self._keepers.release(keeper)
        if is_lent:
            await self.work_dir.caches.take_back(loan, request.scratch_dir)
        if has_files:
            await asyncio.to_thread(remove_tree, request.scratch_dir)
        return attempt.stop.result() if attempt.stop else result

    async def _pass_client_on(self, keeper: KeeperHandle, attempt: ClaimedAttempt) -> None:
        """Gives the keeper an interactive command's relay, just ahead of the command itself."""
        if attempt.client_input and not attempt.stop:
            with suppress(OSError):
                if keeper.offer(*attempt.client_input):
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
        request: wire.RunCommand,
        loan: CacheLoan,
    ) -> Attempt:
        custodian = Custodian(attempt, request.outbox_path, keeper, self._keepers)
        attempt.on_stop, attempt.processes = custodian.stop_command, keeper
        try:
            with self._cores.binding(attempt) as binding, self._guard.watching(attempt, keeper):
                bound = request._replace(cores=binding.cores)
                ended = await keeper.run(bound, attempt.output, attempt.early_messages)
        except KeeperDiedError as error:
            await custodian.retire_keeper()
            tmp_dir = self.accounts.of(attempt.task.user).on_host(request.tmp_dir)
            await asyncio.to_thread(remove_tree, tmp_dir)
            await self.work_dir.caches.take_back(loan, request.scratch_dir)
            self.work_dir.keep(request.scratch_dir)
            return (attempt.stop or StopRequest(Attempt.BOT_DIED, str(error))).result()
        finally:
            attempt.on_stop = attempt.processes = None
        attempt.command_ended = True
        custodian.write_down_soon()
        result = result_of(attempt, request, ended)
        result.notices.extend([*self._hidden_paths(attempt.task, request), *binding.notices])
        await self._store_files(attempt, keeper, request.user, ended, result)
        await self._leave_scratch(request, ended, loan)
        result.notices.extend(loan.notices)
        if ended.ending == wire.SETUP_FAILED:
            await custodian.retire_keeper()
        return result

    async def _finish_recovered(self, attempt: ClaimedAttempt, record: dict[str, Any]) -> Attempt:
        request = self._request(attempt)._replace(scratch_dir=record["scratch_dir"])
        attempt.on_close.append(partial(remove_entry, request.outbox_path))
        ended = wire.CommandEnded(**record["ended"])
        attempt.stop = StopRequest(Attempt.BOT_DIED, f"bot {self._bot_name} died, and restarted")
        if "stop" in record:
            reason = Attempt.FromString(bytes.fromhex(record["stop"]))
            eviction = reason.eviction if reason.HasField("eviction") else None
            attempt.stop = StopRequest(reason.state, reason.message, eviction)
        result = result_of(attempt, request, ended)
        if ended.collected or ended.checkpoint or ended.checkpoint_error:
            sandbox = self.accounts.of(attempt.task.user).sandbox
            keeper = await self._keepers.acquire_patiently(sandbox)
            await self._store_files(attempt, keeper, request.user, ended, result)
            self._keepers.release(keeper)
        await self._leave_scratch(request, ended, loan_for(attempt.task, request.user))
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
        self, request: wire.RunCommand, ended: wire.CommandEnded, loan: CacheLoan
    ) -> None:
        """Comes after the files are stored, since a task may collect from a cache."""
        await self.work_dir.caches.take_back(loan, request.scratch_dir)
        if ended.left_scratch:
            self.work_dir.keep(request.scratch_dir)

    def _hidden_paths(self, task: Task, request: wire.RunCommand) -> list[str]:
        """Returns a notice for each path that is not, in the sandbox, what the submitter meant."""
        named = [task.cwd, *request.stream_paths.values()]
        notices = [
            f"the task's sandbox hides the host's {quoted(path, MAX_PATH_SHOWN)}"
            for path in dict.fromkeys(named)
            if self.accounts.hides(path, task.user)
        ]
        if not (task.cwd or has_own_files(task)) and self.accounts.hides(
            task.submit_dir, task.user
        ):
            folder = quoted(task.submit_dir, MAX_PATH_SHOWN)
            notices.append(f"it ran in a scratch directory, as its sandbox hides {folder}")
        return notices

    def _request(self, attempt: ClaimedAttempt) -> wire.RunCommand:
        task = attempt.task
        account = self.accounts.of(task.user)
        scratch_dir = self.work_dir.scratch_path(attempt.task_id, attempt.number, account.scratch)
        needs_scratch = has_own_files(task) or self.accounts.hides(task.submit_dir, task.user)
        facts = AttemptFacts(attempt, self._bot_name)
        cwd = facts.fill(task.cwd) if task.make_cwd else task.cwd
        fields = task_fields(task)
        if attempt.stands_by:
            fields = {
                name: fields[name] for name in fields.keys() - {"command", "collect", "checkpoint"}
            }
        return wire.RunCommand(
            task=fields,
            env=account.env | task_environment(attempt, facts),
            user=account.user,
            may_be_root=self._may_be_root,
            is_trusted=self.accounts.trusts(task.user),
            cwd=cwd or ("" if needs_scratch else task.submit_dir),
            makes_cwd=task.make_cwd and bool(task.cwd),
            scratch_dir=scratch_dir,
            stream_paths=_stream_paths(attempt, facts),
            straggler_seconds=_STRAGGLER_SECONDS,
            claimed_at=attempt.claimed_at,
            outbox_path=self.work_dir.outbox.entry_path(attempt),
            ticket=ticket_of(attempt),
            tmp_dir=account.tmp_dir(self._temporary.new_path()),
            tmp_files=launcher_files(attempt) + task_files(attempt, facts),
            oom_score=self._guard.oom_score(attempt),
        )


def _setup_failure(error: Exception) -> Attempt:
    return Attempt(state=Attempt.SETUP_FAILED, message=f"the bot cannot set up: {error}")


def _stream_paths(attempt: ClaimedAttempt, facts: AttemptFacts) -> dict[int, str]:
    task, rank = attempt.task, attempt.placement.rank
    has_stdin = task.stdin_file and not attempt.stands_by
    paths = {wire.STDIN: facts.fill(task.stdin_file)} if has_stdin else {}
    for stream, file in ((wire.STDOUT, task.stdout_file), (wire.STDERR, task.stderr_file)):
        if file.path and not attempt.stands_by:
            path = facts.fill(file.path)
            # On a shared disk, a rank that starts late would erase what the others wrote.
            if rank and not file.append and os.path.dirname(path) != "/dev":
                path = f"{path}.{rank}"
            paths[stream] = path
    return paths
