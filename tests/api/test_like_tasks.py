"""Tasks that differ only in their command share the work of admission, and nothing else."""

from datetime import timedelta

from slotwise.common.scripts import SCRIPT_WORD
from slotwise.db.notifications import Channel
from tests.api.support import refused, requests, task
from tests.support.pipeline import payload_of
from tests.support.waiting import eventually


async def test_each_keeps_its_own_command_user_and_reservation(service):
    options = {"time_limit": timedelta(hours=1), "slices": [{"dimensions": ["os=linux"]}]}
    tasks = [task(command=["echo", word], **options) for word in "abc"]
    ids = [one.id for one in (await service.BatchEnqueueTasks(requests=requests(*tasks))).results]
    ids.append((await (await service.user("ada")).EnqueueTask(task=tasks[0])).id)
    await service.MoveTask(id=ids[2], priority=200)

    stored = [await service.get(one) for one in ids]
    assert [(one.command[1], one.user) for one in stored] == [
        *(("a", "admin"), ("b", "admin"), ("c", "admin"), ("a", "ada"))
    ]
    for one in stored:
        reservation = await service.reservation(one.id)
        payload = payload_of(reservation)
        assert (reservation.name, payload.task_id) == (one.task_to_run.reservation, one.id)
        assert (reservation.priority, reservation.demand.user) == (one.priority, one.user)
        assert (reservation.demand.time_limit.seconds, len(reservation.constraints)) == (3600, 1)


async def test_the_command_and_the_rules_are_checked_again(service):
    await service.EnqueueTask(task=task(command=[SCRIPT_WORD], script="true"))
    for command, field in ([], "command"), ([SCRIPT_WORD, "\0"], "command"), (["sh"], "script"):
        with refused("INVALID_ARGUMENT", f"task.{field}"):
            await service.EnqueueTask(task=task(command=command, script="true"))

    assert (await service.EnqueueTask(task=task())).priority == 100
    await service.pipeline.database.run(
        "INSERT INTO pool (name, farm_text, known_resources) VALUES ('default', %s, '{}')",
        "queues: {default: {default_priority: 150}}",
    )
    await service.pipeline.database.run(f"NOTIFY {Channel.POOLS}")

    async def has_new_default():
        return (await service.EnqueueTask(task=task())).priority == 150

    await eventually(has_new_default)
