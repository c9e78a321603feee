"""The leader's memory of its pool. Only the leader's loop may touch it."""

from dataclasses import dataclass, field

from slotwise.backend.settings import BackendSettings
from slotwise.backend.state.bots import BotTable, DueAnswers, Regrouping
from slotwise.backend.state.configuration import PoolConfiguration
from slotwise.backend.state.journal import Journal
from slotwise.backend.state.lines import LineTable
from slotwise.backend.state.matches import BotMatcher
from slotwise.backend.state.reservations import EndWatchers, ReservationTable
from slotwise.backend.state.scheduler import SchedulerFeed
from slotwise.backend.state.suspects import Suspects
from slotwise.scheduler.core import Core
from slotwise.scheduler.estimate.run_times import RunTimes


def ms(seconds: float) -> int:
    return round(seconds * 1000)


@dataclass(slots=True, eq=False)
class PoolState:
    """The parts of the leader's memory, and the time of the present tick."""

    settings: BackendSettings
    journal: Journal
    configuration: PoolConfiguration
    core: Core
    """The scheduler, for asking questions. Changes go through `scheduler`."""
    scheduler: SchedulerFeed
    reservations: ReservationTable
    bots: BotTable
    matcher: BotMatcher
    suspects: Suspects
    lines: LineTable
    recorded_bytes: int
    """The position in the stored recording at which the next commit appends."""
    now_ms: int
    """The database's clock, as `Term.now_ms` gave it when the tick began."""
    awake_ms: int
    """The clock that stops while the term is in doubt, from `Term.awake_ms`."""
    run_times: RunTimes = field(default_factory=RunTimes)
    """For estimates alone. It decides nothing, so it is neither stored nor recorded."""
    regrouping: Regrouping = field(default_factory=Regrouping)
    answers: DueAnswers = field(default_factory=DueAnswers)
    end_watchers: EndWatchers = field(default_factory=EndWatchers)
