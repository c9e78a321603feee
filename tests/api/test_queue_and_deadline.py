"""A task has one queue and one deadline, wherever they are shown."""

import time

from slotwise.common.ids import parse_task_id
from slotwise.tasks.transitions.locking import change_tasks
from slotwise.tasks.transitions.requeue import resubmit
from tests.support.waiting import wait_until

# `dv` is a queue, and also this namespace's name for another.
FARM = """
namespaces: {default: {queues: {default: %s, dv: other}}}
queues: {dv: {}, other: {}, spare: {}}
"""


def apply(farm, default):
    (farm.folder / "farm.yaml").write_text(FARM % default)
    farm.cli("apply", "farm.yaml")


def test_every_command_names_the_queue_that_a_task_is_really_in(new_farm):
    with new_farm(bots=0) as farm:
        farm.add_bot(slots=1)
        apply(farm, "dv")
        bsub = farm.cli("bsub", "-H", "printenv", "LSB_QUEUE")
        assert "<1> is submitted to queue <dv>" in bsub.stdout
        assert [one["queue"] for one in farm.json("ls", "--queue", "dv")] == ["dv"]
        assert farm.json("ls", "--queue", "default") == []
        assert " dv " in farm.cli("bjobs", "-q", "dv").stdout

        farm.cli("bsub", "-H", "printenv", "LSB_QUEUE")
        farm.cli("move", "1", "--priority", "150")
        farm.cli("move", "2", "-q", "dv")
        farm.cli("release", "1", "2")
        farm.cli("wait", "1", "2")
        assert [farm.cli("logs", one).stdout for one in "12"] == ["dv\n", "other\n"]
        assert {row["queue"] for row in farm.json("usage")} == {"dv", "other"}

        farm.cli("queues", "stop", "dv")
        farm.cli("retry", "1")
        (retry,) = farm.json("ls", "--state", "pending")
        assert retry["queue"] == "dv"
        farm.cli("hold", retry["id"])
        apply(farm, "spare")
        wait_until(lambda: farm.json("show", retry["id"])["queue"] == "spare")
        farm.cli("release", retry["id"])
        farm.cli("wait", retry["id"])
        assert farm.cli("logs", retry["id"]).stdout == "spare\n"
        farm.cli("check")


async def deadline(service, task_id):
    return (await service.get(task_id)).task_to_run.expire_time.ToMilliseconds()


async def test_a_deadline_outlasts_moves_and_new_reservations(service):
    task_id = await service.submit(slices=[{"expire": {"seconds": 400}}])
    first = await deadline(service, task_id)
    assert abs(first - (await service.get(task_id)).create_time.ToMilliseconds() - 400_000) <= 1

    for priority in 110, 120:
        await service.MoveTask(id=task_id, priority=priority)
    await service.expire(await service.reservation(task_id), "BOT_INTERNAL_ERROR")
    lost = (await service.reservation(task_id)).name.rpartition("/")[2]
    key = parse_task_id(task_id)
    async with change_tasks(service.pipeline.worker.sweeper._store, [key]) as change:
        assert resubmit(change, key, lost)
    now = time.time()

    assert await deadline(service, task_id) == first
    left = (await service.reservation(task_id)).queuing_timeout.ToMilliseconds()
    assert left <= first - now * 1000 + 1


async def test_the_elements_of_an_array_share_one_deadline(service):
    await service.submit(array="1-600", slices=[{"expire": {"seconds": 400}}])
    await service.drain()

    assert await deadline(service, "1[600]") == await deadline(service, "1[1]") > 0


def test_queue_filters_go_by_the_queue_of_each_element(new_farm):
    def cancelled(array):
        return [one["id"] for one in farm.json("ls", array, "--state", "cancelled")]

    with new_farm(bots=0) as farm:
        apply(farm, "spare")
        for array in "123":
            farm.cli("bsub", "-H", "-J", "q[1-3]", "true")
            farm.cli("move", f"{array}[2]", "-q", "dv")
        assert len(farm.json("ls", "--queue", "other")) == 3
        assert farm.json("ls", "--queue", "dv") == []
        for queue, rows in (("other", 3), ("spare", 6)):
            listed = farm.cli("bjobs", "-noheader", "-o", "queue", "-q", queue).stdout
            assert listed.split() == [queue] * rows

        farm.cli("bkill", "-q", "other")
        assert cancelled("3") == ["3[2]"]
        farm.cli("move", "2[1]", "2[3]", "-q", "dv")
        assert farm.json("cancel", "--queue", "spare") == {"cancelled": 4}
        assert (cancelled("1"), cancelled("2")) == (["1[1]", "1[3]"], [])
        assert farm.json("cancel", "--queue", "other") == {"cancelled": 4}
        farm.cli("check")
