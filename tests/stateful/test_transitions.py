"""Random histories of a small farm on a bad network. SLOTWISE_TEST_HISTORIES asks for more."""

import asyncio
import os

from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from slotwise.backend.state import lines
from tests.stateful.world import World, open_world

STEPS = 300
STEPS_PER_CHECK = 25

MOVES = {
    World.submit: 10,
    World.steer: 5,
    World.work: 15,
    World.poll: 26,
    World.advance: 24,
    World.deliver_late: 12,
    World.sweep: 3,
    World.lose_items: 1,
    World.evict: 3,
    World.pass_the_expiries: 1,
    World.crash_bot: 2,
    World.lose_bot: 2,
    World.restart_backend: 1,
}


async def live_through(database_url, random, log):
    async with open_world(database_url, random, log) as world:
        await world.submit()
        for step, move in enumerate(random.choices(list(MOVES), list(MOVES.values()), k=STEPS)):
            log(f"-- {move.__name__}")
            await move(world)
            if step % STEPS_PER_CHECK == 0:
                await world.promises.check_state()
        log("-- heal")
        await world.heal()
        await world.promises.check_the_end(await world.usage())


# The servers' own timing is not under the seed's control, so shrinking would chase other histories.
@settings(
    max_examples=int(os.environ.get("SLOTWISE_TEST_HISTORIES", "4")),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(random=st.randoms(use_true_random=True))
def test_the_promises_hold_when_messages_are_lost_repeated_and_reordered(
    new_database, monkeypatch, random
):
    monkeypatch.setattr(lines, "SHORT_RUNS_NEEDED", 1)
    history = []
    with new_database() as database_url:
        try:
            asyncio.run(live_through(database_url, random, history.append))
        except Exception as error:
            error.add_note("\n".join(history[: 4 * STEPS]))
            raise
