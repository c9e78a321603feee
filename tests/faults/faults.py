"""The kinds of fault. Each heals before it returns."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import psutil

from tests.faults import leases_ahead
from tests.faults.network import Harm
from tests.faults.rig import PATIENCE_SECONDS
from tests.support.waiting import wait_until

LEADER_SECONDS = 2

_AN_INSTANT = (0.2, 1.0)
_BRIEFLY = (0.3, 2.0)
_A_WHILE = (1.0, 4.0)
_PAST_THE_TERM = (LEADER_SECONDS + 1.5, LEADER_SECONDS + 3.0)
_PAST_THE_LOCKS = (3.0, 7.0)


def kill(rig, role, seconds):
    role.kill()
    time.sleep(seconds)
    rig.start_again(role)


def terminate(rig, role, seconds):
    code = role.stop(signal.SIGTERM, timeout=PATIENCE_SECONDS)
    assert code == 0, f"{role.name} exited with {code} on SIGTERM"
    time.sleep(seconds)
    rig.start_again(role)


def freeze(rig, role, seconds):
    role.freeze()
    time.sleep(seconds)
    role.thaw()


def crash(rig, _, seconds):
    rig.postgres.crash()
    time.sleep(seconds)
    rig.postgres.start()


def switch_over(rig, _, seconds):
    """The old primary is back as the standby a while before the address moves off it."""
    rig.postgres.wait_for_standby()
    rig.postgres.stop()
    rig.replica.promote()
    rig.postgres.start_as_standby()
    time.sleep(seconds)
    rig.swap_servers()


def fill_database_disk(rig, _, seconds):
    with rig.postgres.disk.full():
        time.sleep(seconds)


def fill_disk(rig, bot, seconds):
    with rig.disks[bot.name].full():
        time.sleep(seconds)


def store(harm, heal):
    def inject(rig, _, seconds):
        rig.store.do(harm)
        time.sleep(seconds)
        rig.store.do(heal)

    return inject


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
    deadline = time.monotonic() + PATIENCE_SECONDS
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
    rig.start_again(bot)


def kill_with_files(rig, bot, seconds):
    """The same, but it is the object store that would not take them."""
    with rig.network.harming(Harm.CUT, destination="store"):
        time.sleep(seconds)
        bot.kill()
        time.sleep(0.5)
        rig.start_again(bot)


def kill_on_full_disk(rig, bot, seconds):
    """The same, but its keepers have to wait for room to write them down."""
    with rig.disks[bot.name].full():
        kill_with_results(rig, bot, seconds)
        time.sleep(1)


def kill_until_lost(rig, bot, seconds):
    """The same, but the results come only after the farm has given up on them."""
    with rig.network.harming(Harm.DROP, caller=bot, destination="api"):
        time.sleep(seconds)
        bot.kill()
    _wait_until_lost(rig, bot)
    rig.start_again(bot)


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


def among_leases_ahead(inject):
    """Puts the fault off until the bot holds leases ahead, or for a leader until any bot does."""

    def when_held(rig, role, seconds):
        if any(leases_ahead.looks(rig, role.name if role.kind == "bot" else None)):
            rig.met_leases_ahead.append(role.name)
        inject(rig, role, seconds)

    return when_held


def kill_among_leases_ahead(rig, bot, seconds):
    """The bot is frozen first, so that it is known which of them it can't have claimed."""
    for _ in leases_ahead.looks(rig, bot.name):
        bot.freeze()
        wait_until(lambda: psutil.Process(bot.pid).status() == psutil.STATUS_STOPPED)
        rig.journal.note(note := f"{bot.name} froze at {time.time()}")
        if leases := leases_ahead.held(rig, bot.name):
            bot.kill()
            rig.met_leases_ahead.append(bot.name)
            rig.stranded.append(leases_ahead.Stranded(leases, note, time.time() + seconds))
            break
        bot.thaw()
    kill(rig, bot, seconds)


@dataclass(frozen=True)
class Kind:
    name: str
    victim: str
    """A kind of role, or `leader`, `standby`, `postgres`, `store` or `network`."""
    inject: Callable
    seconds: tuple[float, float]
    ends_the_term: bool = False
    needs: str = ""
    """What the rig must have for it: a `store`, a `replica`, or `disks` that can be filled."""

    @property
    def outlasts_the_session(self):
        return self.inject in (freeze_until_lost, drop_until_lost, kill_until_lost, strand_claims)

    @property
    def is_for_leases_ahead(self):
        return self.name.endswith("leases-ahead")

    @property
    def loses_the_bot(self):
        """Only these faults may cost a running command."""
        return self.outlasts_the_session or self.name.startswith("kill-bot")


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
    Kind("kill-bot-with-leases-ahead", "bot", kill_among_leases_ahead, _AN_INSTANT),
    Kind("freeze-bot-with-leases-ahead", "bot", among_leases_ahead(freeze), _A_WHILE),
    Kind("lose-leases-ahead", "bot", among_leases_ahead(calls(Harm.LOSE_REPLIES)), _BRIEFLY),
    Kind(
        "kill-leader-with-leases-ahead",
        "leader",
        among_leases_ahead(kill),
        _BRIEFLY,
        ends_the_term=True,
    ),
    Kind("switch-postgres", "postgres", switch_over, _BRIEFLY, ends_the_term=True, needs="replica"),
    Kind("kill-store", "store", store("kill", "start"), _BRIEFLY, needs="store"),
    Kind("freeze-store", "store", store("freeze", "thaw"), _PAST_THE_LOCKS, needs="store"),
    Kind("cut-store", "store", callers(Harm.CUT, "store"), _BRIEFLY, needs="store"),
    Kind(
        "lose-store-replies", "store", callers(Harm.LOSE_REPLIES, "store"), _BRIEFLY, needs="store"
    ),
    Kind("kill-bot-with-files", "bot", kill_with_files, (2.5, 4.0), needs="store"),
    Kind("fill-bot-disk", "bot", fill_disk, _PAST_THE_LOCKS, needs="disks"),
    Kind("kill-bot-on-full-disk", "bot", kill_on_full_disk, _A_WHILE, needs="disks"),
    Kind(
        "fill-postgres-disk",
        "postgres",
        fill_database_disk,
        _A_WHILE,
        ends_the_term=True,
        needs="disks",
    ),
)
