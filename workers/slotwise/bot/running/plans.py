"""Working out what a keeper is asked to do for an attempt."""

import marshal
import os
from dataclasses import dataclass

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.files.outbox import ticket_of
from slotwise.bot.files.workdir import WorkDir
from slotwise.bot.keeper import wire
from slotwise.bot.keeper.errors import MAX_PATH_SHOWN
from slotwise.bot.keeper_control.task_fields import task_fields
from slotwise.bot.running.accounts import HostAccount, HostAccounts
from slotwise.bot.running.cores import cores_wanted
from slotwise.bot.running.environment import CommandVariables, script_files, variable_files
from slotwise.bot.running.launchers import launcher_files
from slotwise.bot.running.shortage import ShortageGuard
from slotwise.bot.running.templates import AttemptFacts
from slotwise.bot.running.temporary import TemporaryFolders
from slotwise.bot.settings import SUBMITTER, BotSettings
from slotwise.common.errors import quoted
from slotwise.common.scratch import has_own_files

# What a command leaves behind may be about to finish, like the `tee` of `cmd > >(tee log)`.
_STRAGGLER_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class CommandPlan:
    """What all attempts of one task with one placement have in common, as an array's do."""

    fields: bytes
    account: HostAccount
    is_trusted: bool
    variables: CommandVariables
    cwd: str
    makes_cwd: bool
    has_files: bool
    has_templates: bool
    hides_submit_dir: bool
    tmp_files: tuple[wire.TemporaryFile, ...]
    cores_wanted: int
    oom_score: int


class Planner:
    """The planner makes each attempt's request, and keeps the last plan for the next attempt."""

    def __init__(
        self,
        settings: BotSettings,
        accounts: HostAccounts,
        work_dir: WorkDir,
        temporary: TemporaryFolders,
        guard: ShortageGuard,
    ) -> None:
        self._bot_name = settings.name
        self._may_be_root = settings.user != SUBMITTER
        self._accounts = accounts
        self._work_dir = work_dir
        self._temporary = temporary
        self._guard = guard
        self._last: tuple[object, CommandPlan] | None = None

    def prepare(self, attempt: ClaimedAttempt) -> tuple[CommandPlan, wire.RunCommand]:
        ticket = ticket_of(attempt)
        in_gang = attempt.addresses, attempt.meeting_port, attempt.stands_by
        key = ticket["task"], ticket["placement"], attempt.slice_index, in_gang
        if not self._last or self._last[0] != key:
            self._last = key, self._plan(attempt)
        plan = self._last[1]
        account, cwd, tmp_files = plan.account, plan.cwd, plan.tmp_files
        stream_paths, templated = {}, {}
        if plan.has_templates:
            facts, templates = AttemptFacts(attempt, self._bot_name), attempt.task.env_templates
            cwd = facts.fill(cwd) if plan.makes_cwd else cwd
            stream_paths = _stream_paths(attempt, facts)
            templated = {
                name: facts.variable(one) for name, one in templates.items() if not one.as_file
            }
            tmp_files += variable_files(attempt.task, facts)
        return plan, wire.RunCommand(
            task=plan.fields,
            env=account.env | plan.variables.of(attempt, templated),
            user=account.user,
            may_be_root=self._may_be_root,
            is_trusted=plan.is_trusted,
            cwd=cwd,
            makes_cwd=plan.makes_cwd,
            scratch_dir=self._work_dir.scratch_path(
                attempt.task_id, attempt.number, account.scratch
            ),
            stream_paths=stream_paths,
            straggler_seconds=_STRAGGLER_SECONDS,
            claimed_at=attempt.claimed_at,
            outbox_path=self._work_dir.outbox.entry_path(attempt),
            ticket=ticket,
            tmp_dir=account.tmp_dir(self._temporary.new_path()),
            tmp_files=tmp_files,
            oom_score=plan.oom_score,
        )

    def hidden_paths(
        self, attempt: ClaimedAttempt, plan: CommandPlan, request: wire.RunCommand
    ) -> list[str]:
        """Returns a notice for each path that is not, in the sandbox, what the submitter meant."""
        task = attempt.task
        notices = [
            f"the task's sandbox hides the host's {quoted(path, MAX_PATH_SHOWN)}"
            for path in dict.fromkeys([task.cwd, *request.stream_paths.values()])
            if path and self._accounts.hides(path, task.user)
        ]
        if plan.hides_submit_dir and not (task.cwd or plan.has_files):
            folder = quoted(task.submit_dir, MAX_PATH_SHOWN)
            notices.append(f"it ran in a scratch directory, as its sandbox hides {folder}")
        return notices

    def _plan(self, attempt: ClaimedAttempt) -> CommandPlan:
        task, fields = attempt.task, task_fields(attempt.task)
        if attempt.stands_by:
            for name in ("command", "collect", "checkpoint"):
                fields.pop(name, None)
        has_files, makes_cwd = has_own_files(task), task.make_cwd and bool(task.cwd)
        hides_submit_dir = self._accounts.hides(task.submit_dir, task.user)
        has_streams = task.stdin_file or task.stdout_file.path or task.stderr_file.path
        return CommandPlan(
            fields=marshal.dumps(fields),
            account=self._accounts.of(task.user),
            is_trusted=self._accounts.trusts(task.user),
            variables=CommandVariables(attempt, self._bot_name),
            cwd=task.cwd or ("" if has_files or hides_submit_dir else task.submit_dir),
            makes_cwd=makes_cwd,
            has_files=has_files,
            has_templates=bool(makes_cwd or has_streams or task.env_templates),
            hides_submit_dir=hides_submit_dir,
            tmp_files=launcher_files(attempt) + script_files(task),
            cores_wanted=cores_wanted(attempt),
            oom_score=self._guard.oom_score(attempt),
        )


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
