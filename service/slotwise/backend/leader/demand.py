"""Working out a pool's unmet demand, a little at a time between the leader's ticks."""

import asyncio
import time

from slotwise.backend.leader.loop import Leader
from slotwise.backend.state.pool import PoolState
from slotwise.scheduler.explain.unmet import Survey
from slotwise.scheduler.model.views import UnmetDemand

_STEP_SECONDS = 0.001
_REST_SECONDS = 0.01


class DemandSurveyor:
    """Runs one survey at a time, so that many callers cost the leader no more than one does."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()

    async def unmet_demand(self, leader: Leader) -> UnmetDemand:
        async with self._turn:
            steps = _Steps()
            while (found := await leader.ask(steps.advance)) is None:
                await asyncio.sleep(_REST_SECONDS)
            return found


class _Steps:
    def __init__(self) -> None:
        self._survey: Survey | None = None

    def advance(self, state: PoolState) -> UnmetDemand | None:
        # A new leader starts nothing until its bots are back, so its backlog is not yet demand.
        if state.regrouping.absent:
            return None
        survey = self._survey = self._survey or state.core.survey_unmet_demand()
        until = time.monotonic() + _STEP_SECONDS
        try:
            while True:
                next(survey)
                if time.monotonic() >= until:
                    return None
        except StopIteration as end:
            self._survey = None
            found: UnmetDemand | None = end.value
            return found
