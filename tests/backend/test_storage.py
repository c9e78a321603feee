"""That `check` sees damage, and that the hot statements read only their own rows."""

import json

import pytest

from slotwise.backend.invariants import check
from slotwise.backend.leader import loop
from slotwise.backend.state.deadlines import Deadlines
from slotwise.backend.state.ended import MAX_LISTED, EndedIds
from slotwise.backend.store import archive, changes, reads, retention
from slotwise.db.bulk import row_parameters
from slotwise.remoteworkers.bots_pb2 import COMPLETED, Lease
from tests.backend.harness import Running, reservation
from tests.support.queueing import rows_read
from tests.support.sql import AdHocDatabase
from tests.support.waiting import eventually

FARM = """
resources: {license: {shared: 1}}
limits: {few: {max: {tasks: 1}}}
queues: {top: {quota: {slots: 9}}, default: {parent: top, quota: {slots: 1}, borrow: {slots: 0}}}
"""
NO_MARK = "DELETE FROM scheduler_state WHERE kind = 'mark'"
COPY = """
INSERT INTO reservation
SELECT pool, 'copy', body, created_ms, sequence, not_before_ms, started_ms, placement
FROM reservation WHERE id = 'r'
"""
PROGRESS = {"ready": False, "outcome": None, "decided": True, "settled": True, "evicted_for": ""}
ENDLESS = json.dumps(PROGRESS | {"leases": [["licences", False, None]], "hold_until_ms": 0})


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        ("UPDATE bot SET session = NULL", {"every lease has a session": 1}),
        (
            COPY,
            {
                "no host is over-committed": 2,
                "no device is leased twice": 1,
                "no licence, limit or quota is over-committed": 3,
            },
        ),
        (f"UPDATE reservation SET progress = '{ENDLESS}'", {"all that is held will be freed": 1}),
        (
            "INSERT INTO ended_reservation VALUES ('default', 'r', '', '', 0)",
            {"an ended reservation is not live": 1},
        ),
        (
            "UPDATE recording_chunk SET data = '' WHERE position = 0",
            {"the recording has no gap": 1},
        ),
    ],
    ids=["session", "double lease", "endless hold", "ended", "gap"],
)
async def test_check_names_what_is_damaged(empty_url, damage, expected):
    backend = await Running(empty_url).start()
    await backend.apply(FARM)
    await backend.join(gpu=1)
    await backend.create_many([reservation("r", demand={"request": "rusage[gpu=1:license=1]"})])
    await backend.close()
    database = AdHocDatabase(empty_url)
    await database.run(NO_MARK)
    assert not any((await check(database)).values())
    await database.run(damage)
    assert {
        name: len(found) for name, found in (await check(database)).items() if found
    } == expected
    await database.close()


async def test_statements_planned_on_empty_tables_stay_cheap_on_a_big_backlog(database):
    keys = {"keys": json.dumps(["7", "8"])}
    ended, blob = row_parameters([{"id": "7", "outcome": b""}])
    statements = [
        (statement.sql, *statement.bind({"pool": "default", **parameters}))
        for statement, parameters in [
            (reads._ENDED, keys),
            (reads._BODIES, keys),
            (reads._STORED, keys),
            (changes._DROP_RESERVATIONS, keys),
            (changes._UPDATE_RESERVATIONS, {"rows": ended, "blob": blob}),
            (changes._PUT_ENDED, {"now_ms": 0, "rows": ended, "blob": blob}),
            (retention._ENDED.delete, {"before_ms": 3}),
            (archive._SEGMENTS, {}),
            (archive._END, {}),
            (archive._PAGE, {"start": 10, "stop": 12}),
            (archive._OLD.delete, {"keep_from": 3}),
        ]
    ]
    for statement in statements:
        await rows_read(database, *statement)
    rows = "SELECT 'default', n::text, ''::bytea, {} FROM generate_series(1, 5000) AS n"
    await database.run("INSERT INTO reservation " + rows.format("0, 0, 0"))
    await database.run("INSERT INTO ended_reservation " + rows.format("'', n"))
    await database.run(
        "INSERT INTO recording_chunk "
        "SELECT 'default', n, n, n = 1, 'x' FROM generate_series(1, 5000) AS n"
    )
    for statement in statements:
        assert 0 < await rows_read(database, *statement) < 20, statement[0]


@pytest.mark.parametrize("then", ["time", "create", "question", "failover"])
async def test_a_settled_end_that_nobody_hears_of_shares_the_next_commit(launch, monkeypatch, then):
    monkeypatch.setattr(loop, "_PUT_OFF_MS", 1 if then == "time" else 10**9)
    slow = ("poll_timeout", "session_timeout", "ack_timeout", "sample_interval")
    backend = await launch(**dict.fromkeys(slow, 1200))
    bot = await backend.join()
    await backend.create("r")
    await bot.take("r")
    in_memory = await backend.look(lambda state: state.reservations)
    bot.held.clear()
    poll = bot.update(Lease(id="r", state=COMPLETED, settled=True), hold=True, timeout=600)

    async def is_stored():
        return bool(await backend.database.rows("SELECT FROM reservation WHERE id = 'r'"))

    async def is_gone():
        return not await is_stored()

    await eventually(lambda: not in_memory)
    if then == "time":
        await eventually(is_gone)
    else:
        assert await is_stored()
    if then == "create":
        await backend.create_many([reservation("next")])
    elif then == "question":
        await backend.bot_states()
    elif then == "failover":
        await backend.restart()
        assert await is_stored()
        await bot.complete("r", settled=True)
    assert await is_gone()
    poll.cancel()


def test_only_ids_that_may_have_ended_are_looked_up():
    ended, asked = EndedIds(), ["old", "new", "other"]
    ended.note_stored(["old"], 1)
    ended.note_stored(["new"], 2)
    assert set(ended.maybe_stored(asked)) == {"old", "new"}
    ended.note_deleted(before_ms=2)
    assert set(ended.maybe_stored(asked)) == {"new"}

    ended.note_stored(map(str, range(MAX_LISTED)), 3)
    ended.note_stored(["old"], 4)
    ended.note_deleted(before_ms=3)
    assert set(ended.maybe_stored(asked)) == set(asked)
    ended.note_deleted(before_ms=4)
    assert set(ended.maybe_stored(asked)) == {"old"}


def test_deadlines_keep_the_earliest_time_and_hand_out_a_bounded_number():
    deadlines = Deadlines()
    for item in range(5):
        deadlines.arm(item, 1000)
    deadlines.arm(0, 5000)
    deadlines.arm(4, 500)
    deadlines.disarm(1)
    assert list(deadlines.take_due(499, 10)) == []
    assert list(deadlines.take_due(1000, 2)) == [4, 0]
    assert list(deadlines.take_due(1000, 10)) == [2, 3]
    assert deadlines.next_ms() is None
