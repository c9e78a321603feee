"""The runner that starts real commands."""

import asyncio
import os
import pwd
import signal
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any

import grpc
import structlog

from slotwise.bot.attempt import ClaimedAttempt, StopRequest
from slotwise.bot.cgroups import claim_cgroup
from slotwise.bot.files.custodian import Custodian
from slotwise.bot.files.outbox import Outbox, ticket_of
from slotwise.bot.files.transfers import FileTransfers, TransferError
from slotwise.bot.files.workdir import WorkDir, remove_tree
from slotwise.bot.host import visible_gpus
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.files.custody import remove_entry
from slotwise.bot.keeper.marks import signal_marked
from slotwise.bot.keeper_control.supply import KeeperDiedError, KeeperHandle, KeeperSupply, kill_all
from slotwise.bot.output import OutputBudget
from slotwise.bot.running.descriptors import DescriptorBudget
from slotwise.bot.running.environment import (
    inherited_environment,
    named_directory,
    task_environment,
    with_ids,
)
from slotwise.bot.settings import SUBMITTER, BotSettings
from slotwise.common.errors import InputError, quoted
from slotwise.common.units import format_duration, format_mebibytes
from slotwise.v1.task_pb2 import Attempt, File, Task

log = structlog.get_logger()

_DEFAULT_GRACE_SECONDS = 30.0
_KEEPERS_EXIT_SECONDS = 5.0
_MAX_KEEPERS_WAIT_SECONDS = 300.0
# What a command leaves behind may be about to finish, like the `tee` of `cmd > >(tee log)`.
_STRAGGLER_SECONDS = 10.0
_SIGNALLED = {128 + number: f"ended by {number.name}" for number in signal.Signals}


class CommandRunner:
    def __init__(
        self,
        settings: BotSettings,
        user: str | None,
        work_dir: WorkDir,
        keepers: KeeperSupply,
        transfers: FileTransfers,
        descriptors: DescriptorBudget,
    ) -> None:
        self.work_dir = work_dir
        self._bot_name = settings.name
        self._user = user
        self._keepers = keepers
        self._transfers = transfers
        self._descriptors = descriptors
        self._visible_gpus = visible_gpus()

    async def run(self, attempt: ClaimedAttempt) -> Attempt:
        if attempt.record is not None:
            return await self._finish_recovered(attempt, attempt.record)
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
        order = self._order(attempt)
        try:
            if attempt.task.inputs:
                await self._fetch_inputs(attempt, order.scratch_dir)
            keeper = await self._keepers.acquire()
        except (OSError, TransferError) as error:
            result = Attempt(state=Attempt.SETUP_FAILED, message=f"the bot cannot set up: {error}")
        else:
            if not attempt.stop:
                return await self._run_with(keeper, attempt, order)
            self._keepers.release(keeper)
        if attempt.task.inputs:
            await asyncio.to_thread(remove_tree, order.scratch_dir)
        return attempt.stop.result() if attempt.stop else result

    async def trouble(self) -> str | None:
        self._keepers.end_idle()
        try:
            await self.work_dir.sweep()
            self.work_dir.try_writing()
            await self._keepers.retire(await self._keepers.start())
        except OSError as error:
            return str(error)
        return None

    async def _fetch_inputs(self, attempt: ClaimedAttempt, folder: str) -> None:
        download = asyncio.create_task(self._transfers.download_inputs(attempt, folder))
        attempt.on_stop = lambda _: download.cancel()
        await asyncio.wait([download])
        if not download.cancelled():
            download.result()

    async def _run_with(
        self, keeper: KeeperHandle, attempt: ClaimedAttempt, order: wire.RunCommand
    ) -> Attempt:
        custodian = Custodian(attempt, order.outbox_path, keeper, self._keepers)
        attempt.on_stop = custodian.stop_command
        try:
            outcome = await keeper.run(order, attempt.output)
        except KeeperDiedError as error:
            await custodian.retire_keeper()
            self.work_dir.keep(order.scratch_dir)
            return (attempt.stop or StopRequest(Attempt.BOT_DIED, str(error))).result()
        finally:
            attempt.on_stop = None
        attempt.command_ended = True
        custodian.write_down_soon()
        result = _result(attempt, order, outcome)
        if _has_files_to_store(outcome, result):
            await self._store_files(attempt, keeper, outcome, result)
        if outcome.left_scratch:
            self.work_dir.keep(order.scratch_dir)
        if outcome.ending == wire.SETUP_FAILED:
            await custodian.retire_keeper()
        return result

    async def _finish_recovered(self, attempt: ClaimedAttempt, record: dict[str, Any]) -> Attempt:
        order = self._order(attempt)._replace(scratch_dir=record["scratch_dir"])
        attempt.on_close.append(partial(remove_entry, order.outbox_path))
        outcome = wire.CommandEnded(**record["outcome"])
        attempt.stop = StopRequest(Attempt.BOT_DIED, f"bot {self._bot_name} died, and restarted")
        if "stop" in record:
            reason = Attempt.FromString(bytes.fromhex(record["stop"]))
            eviction = reason.eviction if reason.HasField("eviction") else None
            attempt.stop = StopRequest(reason.state, reason.message, eviction)
        result = _result(attempt, order, outcome)
        if _has_files_to_store(outcome, result):
            keeper = await self._keepers.acquire_patiently()
            keeper.tell(wire.REOPEN, order.user, outcome.collected, record["real_paths"])
            await self._store_files(attempt, keeper, outcome, result)
            self._keepers.release(keeper)
        if outcome.left_scratch:
            self.work_dir.keep(order.scratch_dir)
        return result

    async def _store_files(
        self,
        attempt: ClaimedAttempt,
        keeper: KeeperHandle,
        outcome: wire.CommandEnded,
        result: Attempt,
    ) -> None:
        stored = set()
        for index, (path, sha256, size_bytes, executable) in enumerate(outcome.collected):
            file = File(path=path, sha256=sha256, size_bytes=size_bytes, executable=executable)
            try:
                if sha256 not in stored:
                    await self._transfers.upload(attempt, file, keeper, index)
            except TransferError as error:
                result.message = "; ".join(filter(None, (result.message, str(error))))
                if result.state == Attempt.SUCCEEDED:
                    result.state = Attempt.FAILED
                return
            stored.add(sha256)
            result.collected.append(file)

    def _order(self, attempt: ClaimedAttempt) -> wire.RunCommand:
        task = attempt.task
        scratch_dir = self.work_dir.scratch_path(attempt.task_id, attempt.number)
        has_grace = task.HasField("grace")
        cwd = named_directory(attempt)
        return wire.RunCommand(
            command=list(task.command),
            env=task_environment(attempt, self._bot_name, self._visible_gpus),
            user=task.user if self._user == SUBMITTER else self._user,
            may_be_root=self._user != SUBMITTER,
            cwd=cwd or ("" if task.inputs else task.submit_dir),
            cwd_is_required=bool(task.cwd),
            scratch_dir=scratch_dir,
            stream_files=_stream_files(attempt),
            time_limit_seconds=task.time_limit.ToNanoseconds() / 1e9,
            grace_seconds=task.grace.ToNanoseconds() / 1e9 if has_grace else _DEFAULT_GRACE_SECONDS,
            mem_limit_bytes=task.mem_limit_mib * 2**20,
            collect=list(task.collect),
            straggler_seconds=_STRAGGLER_SECONDS,
            makes_cwd=cwd != task.cwd,
            merges_streams=task.merge_streams,
            cwd_stamp=None if cwd else _stamp(task),
            outbox_path=self.work_dir.outbox.entry_path(attempt),
            ticket=ticket_of(attempt),
        )


def _stamp(task: Task) -> wire.Stamp | None:
    stamp = task.submit_dir_stamp
    files = [(file.path, file.size_bytes, file.modify_seconds) for file in stamp.files]
    return (stamp.inode, files) if stamp.inode else None


def _has_files_to_store(outcome: wire.CommandEnded, result: Attempt) -> bool:
    return bool(outcome.collected) and result.state not in (Attempt.EVICTED, Attempt.BOT_DIED)


def _stream_files(attempt: ClaimedAttempt) -> dict[int, tuple[str, bool]]:
    task, rank = attempt.task, attempt.placement.rank
    files = {}
    for stream, file in ((wire.STDOUT, task.stdout_file), (wire.STDERR, task.stderr_file)):
        if file.path:
            path = with_ids(file.path, attempt.task_id)
            # On a shared disk, a rank that starts late would erase what the others wrote.
            if rank and not file.append and os.path.dirname(path) != "/dev":
                path = f"{path}.{rank}"
            files[stream] = path, file.append
    return files


def _result(attempt: ClaimedAttempt, order: wire.RunCommand, outcome: wire.CommandEnded) -> Attempt:
    ending = outcome.ending
    if ending == wire.EXITED:
        failed = outcome.exit_code or outcome.errors
        result = Attempt(state=Attempt.FAILED if failed else Attempt.SUCCEEDED)
        result.message = _SIGNALLED.get(outcome.exit_code or 0, "")
    elif ending == wire.STOPPED and attempt.stop:
        result = attempt.stop.result()
    elif ending == wire.OUT_OF_TIME:
        message = f"reached its time limit of {format_duration(order.time_limit_seconds)}"
        result = Attempt(state=Attempt.TIMED_OUT, message=message)
    elif ending == wire.OUT_OF_MEMORY:
        message = f"killed at its memory limit of {format_mebibytes(attempt.task.mem_limit_mib)}"
        result = Attempt(state=Attempt.FAILED, message=message, killed_by_mem_limit=True)
    else:
        result = Attempt(
            state=Attempt.FAILED if ending == wire.NOT_STARTED else Attempt.SETUP_FAILED
        )
    if outcome.errors:
        result.message = "; ".join(filter(None, (result.message, *outcome.errors)))
    result.notices.extend(outcome.notices)
    if outcome.exit_code is not None:
        result.exit_code = outcome.exit_code
        result.peak_memory_bytes = outcome.peak_memory_bytes
        result.cpu_time.FromNanoseconds(round(outcome.cpu_seconds * 1e9))
    if outcome.used_scratch:
        result.scratch_dir = order.scratch_dir
    if outcome.left_scratch:
        result.notices.extend(_left_in_scratch(attempt, order))
    return result


def _left_in_scratch(attempt: ClaimedAttempt, order: wire.RunCommand) -> list[str]:
    """Notices of files that the submitter will look for somewhere else."""
    hosts = attempt.placement.allocation.hosts
    place = (
        f"on {hosts[attempt.placement.rank].host if hosts else 'the bot'}, in {order.scratch_dir}"
    )
    paths = sorted({path for path, _ in order.stream_files.values() if not os.path.isabs(path)})
    notices = [f"{quoted(path)} is {place}" for path in paths]
    # The attempt itself names only the first host's scratch directory.
    if attempt.placement.rank and not (notices or attempt.task.inputs):
        notices.append(f"its files are {place}")
    return notices


def _task_user(wanted: str | None) -> str | None:
    """Whom keepers must become; None if they stay who they are."""
    if wanted is None:
        if os.geteuid() == 0:
            raise InputError("as root, say whom tasks run as: --user NAME, or --user submitter")
        return None
    try:
        if wanted != SUBMITTER and pwd.getpwnam(wanted).pw_uid == os.geteuid():
            return None
    except KeyError:
        raise InputError(f"--user: this host has no user {quoted(wanted)}") from None
    if os.geteuid() != 0 or sys.platform != "linux":
        raise InputError("only root on Linux can run tasks as another user; leave out --user")
    return wanted


async def _wait_for_earlier_keepers(outbox: Outbox, marks: range) -> None:
    """They may be hashing files, or waiting for room on the disk to write a result down."""
    if await outbox.wait_for_keepers(1):
        return
    log.warning("waiting for the last bot's keepers", unwritten=sorted(outbox.unwritten_ids()))
    signal_marked(marks, signal.SIGCONT)
    while not await outbox.wait_for_keepers(_MAX_KEEPERS_WAIT_SECONDS) and outbox.unwritten_ids():
        log.warning("results are waiting for room on the disk", folder=str(outbox.path))


@asynccontextmanager
async def open_runner(settings: BotSettings, api: grpc.aio.Channel) -> AsyncIterator[CommandRunner]:
    """First ends whatever an earlier bot of this name left running."""
    user = _task_user(settings.user)
    async with AsyncExitStack() as stack:
        work_dir = stack.enter_context(closing(WorkDir(settings)))
        if user:
            work_dir.check_only_root_can_move()
        marks = await work_dir.lock()
        await _wait_for_earlier_keepers(work_dir.outbox, marks)
        await kill_all(marks)
        descriptors = DescriptorBudget()
        env = inherited_environment(settings.token)
        keepers = KeeperSupply(env, marks, claim_cgroup(), descriptors.original_limit)
        stack.push_async_callback(work_dir.outbox.wait_for_keepers, _KEEPERS_EXIT_SECONDS)
        stack.callback(keepers.close)
        stack.callback(asyncio.create_task(work_dir.sweep_forever()).cancel)
        keepers.release(await keepers.start())
        transfers = FileTransfers(api, settings.token, descriptors.downloads)
        yield CommandRunner(settings, user, work_dir, keepers, transfers, descriptors)
