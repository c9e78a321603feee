from tests.operator.conftest import Desk
from tests.support.waiting import wait_until

NO_HURRY = {f"SLOTWISE_{name}": "1h" for name in ("CLAIM_WITHIN", "ACK_TIMEOUT", "POLL_GAP")}
NINTH_WAITS = '[ "$SLOTWISE_ARRAY_INDEX" != 9 ] || until [ -e go ]; do sleep 0.1; done'


def test_tasks_that_a_real_bot_holds_ahead_can_be_cancelled_held_and_moved_to_a_free_bot(
    make_farm, tmp_path
):
    farm = make_farm(bots=0, settings=NO_HURRY)
    farm.add_bot(slots=1)
    desk = Desk(farm, tmp_path)
    array = desk.submit(NINTH_WAITS, array="1-13")
    slow, first, second, held, cancelled = (f"{array}[{index}]" for index in range(9, 14))
    desk.until_running(slow)
    desk.until_pending_for(cancelled, "LINED_UP")
    for asked in cancelled, array:
        why = farm.cli("why", asked).stdout
        assert "the bot bot1 (last heard " in why
        assert "no longer waits" not in why
    assert desk.state(first) == "PENDING"

    desk.client.cancel(cancelled)
    farm.cli("hold", held)
    wait_until(lambda: farm.sql("SELECT count(*) FROM reservation") == [(3,)])
    farm.add_bot(slots=1)
    moved = desk.until_succeeded(first, second)
    assert [[one.allocation.hosts[0].host for one in task.attempts] for task in moved] == [
        ["bot2"],
        ["bot2"],
    ]
    assert list(map(desk.state, (slow, held, cancelled))) == ["RUNNING", "WAITING", "CANCELLED"]
