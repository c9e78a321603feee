"""Keeping submitters apart: the account and the sandbox that each one's tasks get on this bot."""

import os
import pwd
import sys
from contextlib import suppress
from dataclasses import dataclass, field

import structlog

from slotwise.bot.files.workdir import WorkDir
from slotwise.bot.keeper import wire
from slotwise.bot.keeper_control.supply import KeeperSupply
from slotwise.bot.running.reserved_ids import ReservedIds, usable_range, write_user_lists
from slotwise.bot.running.sandbox_plan import SHORT_SCRATCH, SandboxPlan
from slotwise.bot.settings import EVERYONE, SUBMITTER, BotSettings
from slotwise.common.dimensions import SUBMITTERS_PROPERTY
from slotwise.common.errors import InputError, quoted
from slotwise.common.scratch import is_within
from slotwise.remoteworkers.worker_pb2 import Worker

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class HostAccount:
    """How one submitter's tasks run here."""

    user: wire.User = None
    env: dict[str, str] = field(default_factory=dict)
    sandbox: wire.Sandbox = ()
    scratch: str = ""
    """The folder for their scratch directories, if the sandbox hides the usual one."""

    def tmp_dir(self, usual: str) -> str:
        """Returns where a `TMPDIR` goes. A sandbox's /tmp won't do, as it is in memory."""
        return f"{SHORT_SCRATCH}/{usual.rpartition('/')[2]}" if self.scratch else usual

    def on_host(self, tmp_dir: str) -> str:
        """Returns the bot's own path to such a folder."""
        return f"{self.scratch}/{tmp_dir.rpartition('/')[2]}" if self.scratch else tmp_dir


class HostAccounts:
    def __init__(self, settings: BotSettings) -> None:
        """Raises `InputError` if the options can't be honoured."""
        self._settings = settings
        self._shared_name, self._shared_uid = _shared_account(settings)
        self.changes_user = self._shared_uid != os.geteuid()
        self._shared = HostAccount(self._shared_name if self.changes_user else None)
        self._trusted = {*settings.trusted, *filter(None, [self._shared_name])}
        self._by_submitter: dict[str, HostAccount] = {}
        self._reserved: ReservedIds | None = None
        self._plan: SandboxPlan | None = None
        self._only: list[str] | None = None
        """Whose tasks a bot takes that can't keep submitters apart. Empty until the first comes."""
        self._worker = Worker()

    async def open(self, work_dir: WorkDir, keepers: KeeperSupply) -> None:
        """Finds out what this host offers for keeping submitters apart."""
        self._work_dir = work_dir
        settings = self._settings
        if settings.user == SUBMITTER or EVERYONE in self._trusted:
            return
        if self._shared_uid is None:
            self._reserve_ids()
            return
        try:
            self._plan = await self._try_sandbox(self._shared_uid, keepers)
        except OSError as error:
            log.info("this host allows no sandbox", cause=str(error))
        if self._shared_uid == 0:
            # Root owns the host even in a sandbox, so only the trusted share its account.
            try:
                work_dir.check_only_root_can_move()
                self._reserve_ids()
            except InputError as error:
                log.info("submitters can't have accounts of their own", cause=str(error))
                self._plan = None
        if not (self._plan or self._reserved):
            self._only = sorted(self._trusted) if settings.trusted else work_dir.only_submitter()
            log.warning("this bot can't keep submitters apart, so it takes no second one's tasks")

    def advertise_in(self, worker: Worker) -> None:
        """Has the bot's description say whose tasks it takes, now and when that is settled."""
        self._worker = worker
        for name in self._only or ():
            worker.devices[0].properties.add(key=SUBMITTERS_PROPERTY, value=name)

    def admit(self, submitter: str) -> None:
        """Prepares for a submitter's task, or raises `OSError` if it must not run here."""
        if self._only == []:
            self._work_dir.set_only_submitter(submitter)
            self._only = [submitter]
            self.advertise_in(self._worker)
        # The farm may have placed it before it heard of the first submitter.
        if self._only and submitter not in self._only:
            raise OSError("it can't keep submitters apart, and has run another's task")
        self.of(submitter)

    def of(self, submitter: str) -> HostAccount:
        if submitter not in self._by_submitter:
            self._by_submitter[submitter] = self._make(submitter)
        return self._by_submitter[submitter]

    def trusts(self, submitter: str) -> bool:
        shares_account = self._settings.user != SUBMITTER
        return shares_account and not self._trusted.isdisjoint((submitter, EVERYONE))

    def hides(self, path: str, submitter: str) -> bool:
        """Whether what the host has at that path is missing from the submitter's sandbox."""
        if not (self._plan and (sandbox := self.of(submitter).sandbox)):
            return False
        own = (folder for folder, access in sandbox if os.path.isabs(access))
        return self._plan.hides(path) and not any(is_within(path, folder) for folder in own)

    def _make(self, submitter: str) -> HostAccount:
        if self._settings.user == SUBMITTER:
            return HostAccount(submitter)
        if submitter in self._trusted or not (self._reserved or self._plan):
            return self._shared
        uid = self._reserved.of(submitter) if self._reserved else self._shared_uid
        assert uid is not None
        home, scratch = self._work_dir.folders_of(submitter, uid)
        user = (submitter, uid) if self._reserved else self._shared.user
        env = {"HOME": str(home)}
        if not self._plan:
            return HostAccount(user, env)
        copies = write_user_lists(submitter, uid, home) if self._reserved else {}
        return HostAccount(user, env, self._plan.with_own(home, scratch, copies), str(scratch))

    def _reserve_ids(self) -> None:
        ids = usable_range(self._settings.account_ids)
        if not ids:
            raise InputError(
                "this host lacks the user ids for submitters' accounts; "
                "name some with --accounts, or have tasks share one with --user"
            )
        if not self._plan:
            self._work_dir.check_all_can_enter()
        self._reserved = ReservedIds(ids, self._work_dir.accounts_folder())

    async def _try_sandbox(self, uid: int, keepers: KeeperSupply) -> SandboxPlan:
        if sys.platform != "linux":
            raise OSError("it needs Linux")
        plan = SandboxPlan(self._settings, self._work_dir.path, uid)
        await keepers.try_starting(plan.bare())
        return plan


def _shared_account(settings: BotSettings) -> tuple[str | None, int | None]:
    """Returns the name and the id of the account that tasks share, if they share one."""
    name, own_uid = settings.user, os.geteuid()
    if own_uid != 0 and settings.account_ids:
        raise InputError("only root can give submitters accounts; leave out --accounts")
    if name is None and own_uid != 0:
        with suppress(KeyError):
            name = pwd.getpwuid(own_uid).pw_name
        return name, own_uid
    if name is None and settings.trusted:
        raise InputError("--trust lets submitters share an account; name it with --user")
    try:
        uid = None if name in (None, SUBMITTER) else pwd.getpwnam(name or "").pw_uid
    except KeyError:
        raise InputError(f"--user: this host has no user {quoted(name or '')}") from None
    if uid != own_uid and (own_uid != 0 or sys.platform != "linux"):
        raise InputError("only root on Linux can run tasks as another user than the bot's own")
    return (None, None) if uid is None else (name, uid)
