"""A seeded plan of faults, and carrying it out."""

import math
import threading
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

from tests.faults.faults import KINDS, Kind
from tests.faults.rig import PATIENCE_SECONDS
from tests.support.waiting import wait_until

APIS, BACKENDS, WORKERS, BOTS = 2, 2, 2, 5

_RECOVERY_SECONDS = 2.0
_NOTICING_SECONDS = 4.0

_SUBJECTS = {
    "api": [f"api{number + 1}" for number in range(APIS)],
    "worker": [f"worker{number + 1}" for number in range(WORKERS)],
    "bot": [f"bot{number + 1}" for number in range(BOTS)],
    "leader": ["backends"],
    "standby": ["backends"],
    "postgres": ["postgres"],
    "store": ["store"],
    "network": ["network"],
}


@dataclass(frozen=True)
class Fault:
    kind: Kind
    subject: str
    """Faults overlap, but not two with one subject."""
    at_seconds: float
    seconds: float
    end_seconds: float


def plan_faults(random, count, gap_seconds, session_seconds, kinds=KINDS):
    """Deals out every kind once, in a shuffled order, and then again.

    Each new term gives every bot a fresh session timeout. So a deal begins with the faults that
    lose a bot, and those that end a term wait for them. Later deals have only two of those, or
    most bots would be away for much of a long run.
    """
    faults, deck, free_at = [], [], defaultdict(float)
    now = calm_until = 0.0
    losing_seconds = session_seconds + _NOTICING_SECONDS

    def earliest(kind, subject):
        return max(now, free_at[subject], calm_until if kind.ends_the_term else 0)

    def deal():
        shuffled = random.sample(kinds, len(kinds))
        losing = [kind for kind in shuffled if kind.outlasts_the_session]
        return losing[: 2 if faults else None] + [kind for kind in shuffled if kind not in losing]

    for _ in range(count):
        deck = deck or deal()
        now += random.uniform(0.5, 1.5) * gap_seconds
        choices = [
            (kind, subject)
            for kind in deck
            for subject in random.sample(_SUBJECTS[kind.victim], len(_SUBJECTS[kind.victim]))
        ]
        kind, subject = min(choices, key=lambda choice: earliest(*choice))
        deck.remove(kind)
        now, seconds = earliest(kind, subject), random.uniform(*kind.seconds)
        end_seconds = now + seconds + kind.outlasts_the_session * losing_seconds
        free_at[subject] = end_seconds + _RECOVERY_SECONDS
        if kind.outlasts_the_session:
            calm_until = now + losing_seconds
        faults.append(Fault(kind, subject, now, seconds, end_seconds))
    return faults


class Injector:
    def __init__(self, rig, faults, submit_run, say):
        self._rig, self._journal, self._say = rig, rig.journal, say
        self._submit_run = submit_run
        self._plans = defaultdict(list)
        for fault in faults:
            self._plans[fault.subject].append(fault)
        self._lock = threading.Lock()
        self._losing_bots = set()
        self.injected = Counter()
        self.bot_outages = defaultdict(list)
        """For each bot, the spans of wall-clock time in which it could rightly be called lost."""
        self.violations = []
        """Roles that exited by themselves, and faults that did not heal."""

    def jobs(self):
        """One for each subject, to run side by side."""
        began = time.monotonic()
        return [partial(self._carry_out, plan, began) for plan in self._plans.values()]

    def revive(self, roles):
        """Starts those that have exited, so that the rest of the run still tells something."""
        for role in roles:
            if not role.alive:
                self._complain(f"{role.name} has exited with {role.process.poll()}")
                role.start()
            role.thaw()

    def _complain(self, text):
        self.violations.append(text)
        self._say(f"BROKEN: {text}")

    def _carry_out(self, plan, began):
        for fault in plan:
            time.sleep(max(0, began + fault.at_seconds - time.monotonic()))
            try:
                self._inject(fault)
            except Exception as error:
                self._complain(f"{fault.kind.name} of {fault.subject} went wrong: {error!r}")
                self.revive(self._roles_of(fault.subject))

    def _inject(self, fault):
        kind = fault.kind
        if kind.ends_the_term:
            # On a busy machine, losing a bot takes longer than was planned.
            wait_until(lambda: not self._losing_bots, timeout=2 * PATIENCE_SECONDS)
        self.revive(self._roles_of(fault.subject))
        if kind.is_for_leases_ahead:
            self._submit_run()
        role = self._victim(fault)
        line = f"{kind.name} {role.name if role else ''}".strip()
        self._journal.note(line)
        self._say(f"{line}, {fault.seconds:.1f} s")
        if kind.victim == "bot":
            self._inject_into_bot(fault, role)
        else:
            kind.inject(self._rig, role, fault.seconds)
        with self._lock:
            self.injected[kind.name] += 1

    def _inject_into_bot(self, fault, bot):
        kind, pid, logged = fault.kind, bot.pid, bot.log.stat().st_size
        outage = [time.time(), math.inf]
        if kind.loses_the_bot:
            self.bot_outages[bot.name].append(outage)
        if kind.outlasts_the_session:
            self._losing_bots.add(bot.name)
        try:
            kind.inject(self._rig, bot, fault.seconds)
        finally:
            self._losing_bots.discard(bot.name)
        if kind.loses_the_bot or bot.pid != pid:
            # It is lost until it has a session again, which another fault can put off.
            wait_until(lambda: _has_joined(bot, logged), timeout=PATIENCE_SECONDS)
        outage[1] = time.time()

    def _roles_of(self, subject):
        farm = self._rig.farm
        return [role for role in farm.roles if subject in (role.name, f"{role.kind}s")]

    def _victim(self, fault):
        if fault.kind.victim == "leader":
            return self._rig.leader()
        if fault.kind.victim == "standby":
            return self._rig.standby()
        return next(iter(self._roles_of(fault.subject)), None)


def _has_joined(bot, offset):
    assert bot.alive, f"{bot.name} exited"
    with bot.log.open("rb") as log:
        log.seek(offset)
        return b'"joined"' in log.read()
