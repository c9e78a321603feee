"""Instructions, from the table to a real bot and back."""

import asyncio

import pytest

from slotwise.common.ids import parse_task_id
from slotwise.db.bulk import Writes
from slotwise.db.database import Database
from slotwise.db.notifications import Listener
from slotwise.instructions import store
from slotwise.instructions.instructor import Instructor
from slotwise.instructions.members import running_members
from slotwise.tasks.store.tasks import TaskStore
from slotwise.v1.instructions_pb2 import Answer, Instruction
from slotwise.v1.task_pb2 import Task
from tests.support.waiting import eventually


@pytest.fixture
async def database(farm):
    opened = Database(farm.database_url)
    yield opened
    await opened.close()


async def test_a_bot_answers_and_nothing_is_left(farm, database):
    client = farm.client()
    task_id = client.submit(["sleep", "600"])
    await eventually(lambda: client.get(task_id).state == Task.RUNNING)
    key = parse_task_id(task_id)
    (member,) = running_members(key, (await TaskStore(database).read([key]))[key].claims)
    listener = Listener(farm.database_url)
    instructor = Instructor(database, listener)
    listening = asyncio.create_task(listener.run())
    try:
        (answer,) = await instructor.ask([member], Instruction(), 60)
        assert "too old" in answer.error
        absent = member._replace(bot="absent")
        assert await instructor.ask([absent], Instruction(), 0.05) == [None]

        writes = Writes()
        store.tell(writes, [([member, absent], Instruction())])
        await writes.run(database)
        await eventually(lambda: farm.sql("SELECT bot FROM instruction") == [("absent",)])
        ((left,),) = farm.sql("SELECT id FROM instruction")
        await store.answer(database, left, "another member's token", Answer())
        await store.forget_stale(database)
        assert farm.sql("SELECT id FROM instruction") == [(left,)]
    finally:
        listening.cancel()
        client.cancel(task_id)
    client.wait(task_id)
    await store.forget_stale(database)
    assert not farm.sql("SELECT id FROM instruction")
