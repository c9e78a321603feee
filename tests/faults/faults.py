"""The faults, a seeded plan of them, and carrying it out. Each heals before it returns."""

import signal
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial

from tests.faults.network import Harm
from tests.support.waiting import wait_until

APIS, BACKENDS, WORKERS, BOTS = 2, 2, 2, 5
SESSION_SECONDS = 12
LEADER_SECONDS = 2
SETTINGS = {
    "SLOTWISE_SESSION_TIMEOUT": f"{SESSION_SECONDS}s",
    "SLOTWISE_ACK_TIMEOUT": f"{SESSION_SECONDS}s",
    "SLOTWISE_LEADER_TIMEOUT": f"{LEADER_SECONDS}s",
    "SLOTWISE_LICENCE_HOLD": "1m",
    "SLOTWISE_QUEUE_LEASE": "3s",
    "SLOTWISE_SWEEP_INTERVAL": "2s",
}

_AN_INSTANT = (0.2, 1.0)
_BRIEFLY = (0.3, 2.0)
_A_WHILE = (1.0, 4.0)
_PAST_THE_TERM = (LEADER_SECONDS + 1.5, LEADER_SECONDS + 3.0)
_PAST_THE_LOCKS = (3.0, 7.0)
_RECOVERY_SECONDS = 2.0
_LOSING_SECONDS = SESSION_SECONDS + 4


def _start_again(role):
    logged = role.log.stat().st_size
    role.start()
    # A role sets its signal handlers before it logs anything.
    wait_until(lambda: role.log.stat().st_size > logged, timeout=120)


def kill(rig, role, seconds):
    role.kill()
    time.sleep(seconds)
    _start_again(role)


def terminate(rig, role, seconds):
    code = role.stop(signal.SIGTERM, timeout=120)
    assert code == 0, f"{role.name} exited with {code} on SIGTERM"
    time.sleep(seconds)
    _start_again(role)


def freeze(rig, role, seconds):
    role.freeze()
    time.sleep(seconds)
    role.thaw()


def crash(rig, _, seconds):
    rig.postgres.crash()
    time.sleep(seconds)
    rig.postgres.start()


def calls(harm, destination=None):
    """Harms what the role sends to that destination, or to all."""

    def inject(rig, role, seconds):
        with rig.network.harming(harm, caller=role, destination=destination):
            time.sleep(seconds)

    return inject


def callers(harm, destination=None):
    """Harms what anybody sends to that destination, or to the role."""

    def inject(rig, role, seconds):
        with rig.network.harming(harm, destination=destination or role.name):
            time.sleep(seconds)

    return inject


def _wait_until_lost(rig, bot):
    query = "SELECT name FROM bot WHERE name = %s AND session IS NULL"
    deadline = time.monotonic() + 10 * _LOSING_SECONDS
    while not rig.sql(query, bot.name):
        assert time.monotonic() < deadline, f"{bot.name} is silent, and was not called lost"
        time.sleep(0.5)


def freeze_until_lost(rig, bot, seconds):
    bot.freeze()
    _wait_until_lost(rig, bot)
    time.sleep(seconds)
    bot.thaw()


def drop_until_lost(rig, bot, seconds):
    with rig.network.harming(Harm.DROP, caller=bot):
        _wait_until_lost(rig, bot)
        time.sleep(seconds)


def kill_with_results(rig, bot, seconds):
    """The bot is killed while it holds results that it could not deliver."""
    with rig.network.harming(Harm.DROP, caller=bot, destination="api"):
        time.sleep(seconds)
        bot.kill()
    _start_again(bot)


def kill_until_lost(rig, bot, seconds):
    """The same, but the results come only after the farm has given up on them."""
    with rig.network.harming(Harm.DROP, caller=bot, destination="api"):
        time.sleep(seconds)
        bot.kill()
    _wait_until_lost(rig, bot)
    _start_again(bot)


def strand_claims(rig, bot, seconds):
    """The bot takes leases that it cannot claim, and its claims arrive after it was called lost."""
    stall = partial(rig.network.harming, Harm.STALL, caller=bot)
    with ExitStack() as from_backends:
        with stall(destination="api"):
            time.sleep(2)
            for backend in rig.farm.all("backend"):
                from_backends.enter_context(stall(destination=backend.name))
            _wait_until_lost(rig, bot)
            time.sleep(0.5)
        time.sleep(seconds)


@dataclass(frozen=True)
class Kind:
    name: str
    victim: str
    """A kind of role, or `leader`, `standby`, `postgres` or `network`."""
    inject: Callable
    seconds: tuple[float, float]
    ends_the_term: bool = False

    @property
    def outlasts_the_session(self):
        return self.inject in (freeze_until_lost, drop_until_lost, kill_until_lost, strand_claims)

    @property
    def loses_the_bot(self):
        """Only these faults may cost a running command."""
        is_killed = self.victim == "bot" and self.inject in (kill, kill_with_results)
        return self.outlasts_the_session or is_killed


KINDS = (
    Kind("kill-api", "api", kill, _BRIEFLY),
    Kind("kill-leader", "leader", kill, _A_WHILE, ends_the_term=True),
    Kind("kill-standby", "standby", kill, _AN_INSTANT),
    Kind("kill-worker", "worker", kill, _BRIEFLY),
    Kind("kill-bot", "bot", kill, _AN_INSTANT),
    Kind("kill-bot-with-results", "bot", kill_with_results, _A_WHILE),
    Kind("kill-bot-until-lost", "bot", kill_until_lost, _A_WHILE),
    Kind("crash-postgres", "postgres", crash, _AN_INSTANT, ends_the_term=True),
    Kind("freeze-api", "api", freeze, _PAST_THE_LOCKS),
    Kind("freeze-leader", "leader", freeze, _PAST_THE_TERM, ends_the_term=True),
    Kind("freeze-standby", "standby", freeze, _BRIEFLY),
    Kind("freeze-worker", "worker", freeze, _PAST_THE_LOCKS),
    Kind("freeze-bot", "bot", freeze, _A_WHILE),
    Kind("freeze-bot-until-lost", "bot", freeze_until_lost, _BRIEFLY),
    Kind("terminate-api", "api", terminate, _AN_INSTANT),
    Kind("terminate-leader", "leader", terminate, _AN_INSTANT, ends_the_term=True),
    Kind("terminate-worker", "worker", terminate, _AN_INSTANT),
    Kind("terminate-bot", "bot", terminate, _AN_INSTANT),
    Kind("lose-api-replies", "network", callers(Harm.LOSE_REPLIES, "api"), _BRIEFLY),
    Kind("lose-leader-replies", "leader", callers(Harm.LOSE_REPLIES), _BRIEFLY),
    Kind("lose-bot-replies", "bot", calls(Harm.LOSE_REPLIES), _A_WHILE),
    Kind(
        "lose-commit-replies",
        "postgres",
        callers(Harm.LOSE_REPLIES, "postgres"),
        _AN_INSTANT,
        ends_the_term=True,
    ),
    Kind("stall-api-commits", "api", calls(Harm.STALL), _PAST_THE_LOCKS),
    Kind("stall-leader-commits", "leader", calls(Harm.STALL), _PAST_THE_TERM, ends_the_term=True),
    Kind("stall-worker", "worker", calls(Harm.STALL), _PAST_THE_LOCKS),
    Kind("strand-claims", "bot", strand_claims, (2.5, 3.5)),
    Kind("drop-leader", "leader", callers(Harm.DROP), _BRIEFLY),
    Kind("drop-worker", "worker", calls(Harm.DROP), _A_WHILE),
    Kind("drop-bot-until-lost", "bot", drop_until_lost, _BRIEFLY),
    Kind("cut-api", "network", callers(Harm.CUT, "api"), _AN_INSTANT),
    Kind("cut-leader", "leader", callers(Harm.CUT), _AN_INSTANT),
    Kind(
        "cut-postgres", "postgres", callers(Harm.CUT, "postgres"), _AN_INSTANT, ends_the_term=True
    ),
    Kind("delay-postgres", "network", callers(Harm.DELAY, "postgres"), _BRIEFLY),
    Kind("delay-bot", "bot", calls(Harm.DELAY), _A_WHILE),
)

_SUBJECTS = {
    "api": [f"api{number + 1}" for number in range(APIS)],
    "worker": [f"worker{number + 1}" for number in range(WORKERS)],
    "bot": [f"bot{number + 1}" for number in range(BOTS)],
    "leader": ["backends"],
    "standby": ["backends"],
    "postgres": ["postgres"],
    "network": ["network"],
}


@dataclass(frozen=True)
class Fault:
    kind: Kind
    subject: str
    """Faults overlap, but not two with one subject."""
    at_seconds: float
    seconds: float

    @property
    def end_seconds(self):
        return self.at_seconds + self.seconds + self.kind.outlasts_the_session * _LOSING_SECONDS


def plan_faults(random, count, gap_seconds, kinds=KINDS):
    """Deals out every kind once, in a shuffled order, and then again.

    Each new term gives every bot a fresh session timeout. So a deal begins with the faults that
    lose a bot, and those that end a term wait for them.
    """
    faults, deck, free_at = [], [], defaultdict(float)
    now = calm_until = 0.0

    def earliest(kind, subject):
        return max(now, free_at[subject], calm_until if kind.ends_the_term else 0)

    for _ in range(count):
        deck = deck or sorted(
            random.sample(kinds, len(kinds)), key=lambda kind: not kind.outlasts_the_session
        )
        now += random.uniform(0.5, 1.5) * gap_seconds
        choices = [
            (kind, subject)
            for kind in deck
            for subject in random.sample(_SUBJECTS[kind.victim], len(_SUBJECTS[kind.victim]))
        ]
        kind, subject = min(choices, key=lambda choice: earliest(*choice))
        deck.remove(kind)
        now = earliest(kind, subject)
        fault = Fault(kind, subject, now, random.uniform(*kind.seconds))
        free_at[subject] = fault.end_seconds + _RECOVERY_SECONDS
        if kind.outlasts_the_session:
            calm_until = now + _LOSING_SECONDS
        faults.append(fault)
    return faults


class Injector:
    def __init__(self, rig, journal, faults, say):
        self._rig, self._journal, self._say = rig, journal, say
        self._plans = defaultdict(list)
        for fault in faults:
            self._plans[fault.subject].append(fault)
        self._lock = threading.Lock()
        self._losing_bots = set()
        self.injected = Counter()
        self.bot_outages = defaultdict(list)
        """For each bot, the spans of wall-clock time in which it could rightly be called lost."""

    def jobs(self):
        """One for each subject, to run side by side."""
        began = time.monotonic()
        return [lambda plan=plan: self._carry_out(plan, began) for plan in self._plans.values()]

    def _carry_out(self, plan, began):
        for fault in plan:
            time.sleep(max(0, began + fault.at_seconds - time.monotonic()))
            if fault.kind.ends_the_term:
                # On a busy machine, losing a bot takes longer than was planned.
                wait_until(lambda: not self._losing_bots, timeout=20 * _LOSING_SECONDS)
            kind, role = fault.kind, self._victim(fault)
            line = f"{kind.name} {role.name if role else ''}".strip()
            self._journal.note(line)
            self._say(f"{time.monotonic() - began:6.1f} s  {line}, {fault.seconds:.1f} s")
            with self._noting(fault):
                kind.inject(self._rig, role, fault.seconds)

    @contextmanager
    def _noting(self, fault):
        began = time.time()
        if fault.kind.outlasts_the_session:
            self._losing_bots.add(fault.subject)
        yield
        self._losing_bots.discard(fault.subject)
        if fault.kind.outlasts_the_session:
            # It is lost until it has a session again, which another fault can put off.
            query = "SELECT name FROM bot WHERE name = %s AND session IS NOT NULL"
            wait_until(lambda: self._rig.sql(query, fault.subject), timeout=20 * _LOSING_SECONDS)
        with self._lock:
            self.injected[fault.kind.name] += 1
            if fault.kind.loses_the_bot:
                self.bot_outages[fault.subject].append((began, time.time()))

    def _victim(self, fault):
        if fault.kind.victim == "leader":
            return self._rig.leader()
        if fault.kind.victim == "standby":
            return self._rig.standby()
        return next((role for role in self._rig.farm.roles if role.name == fault.subject), None)
