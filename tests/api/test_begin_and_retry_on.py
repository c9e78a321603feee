"""When a task may begin, which endings are retried, and finding tasks by their bot."""

from tests.api.support import placement, refused, state, task


async def test_only_the_chosen_endings_are_retried(service):
    for retry_on, outcome, code, is_retried in [
        ({"lost": True}, "BOT_DIED", None, True),
        ({"lost": True}, "FAILED", 1, False),
        ({"lost": True}, "TIMED_OUT", None, False),
        ({"timeout": True}, "TIMED_OUT", None, True),
        ({"any_exit": True}, "FAILED", 3, True),
        ({"any_exit": True}, "BOT_DIED", None, False),
        ({"exit_codes": [75]}, "FAILED", 75, True),
        ({"exit_codes": [75]}, "FAILED", 1, False),
        ({"exit_codes": [75]}, "TIMED_OUT", 75, False),
    ]:
        task_id = await service.submit(retries=1, retry_on=retry_on)
        await service.run(task_id, outcome, exit_code=code)
        assert state(await service.get(task_id)) == ("PENDING" if is_retried else outcome)

    for fields, field in [
        ({"retry_on": {"lost": True}}, "retry_on"),
        ({"retries": 1, "retry_on": {}}, "retry_on"),
        ({"retries": 1, "retry_on": {"exit_codes": [256]}}, "retry_on"),
        ({"begin_time": {"seconds": 2**40}}, "begin_time"),
        ({"begin_after": {"seconds": -1}}, "begin_after"),
    ]:
        with refused("INVALID_ARGUMENT", f"task.{field}"):
            await service.EnqueueTask(task=task(**fields))


async def test_the_wait_and_the_expiry_count_from_the_begin_time(service):
    task_id = await service.submit(
        begin_after={"seconds": 7200}, slices=[{"expire": {"seconds": 60}}]
    )

    stored, demand = await service.get(task_id), (await service.reservation(task_id)).demand

    def after_creation(time):
        return round((time.ToMilliseconds() - stored.create_time.ToMilliseconds()) / 1000)

    times = stored.begin_time, demand.begin_time, demand.queue_time, stored.task_to_run.expire_time
    assert list(map(after_creation, times)) == [7200, 7200, 7200, 7260]


async def test_tasks_are_listed_by_the_bots_that_they_ran_on(service):
    moved, array = await service.submit(retries=1), await service.submit(array="1-3")
    gang = await service.submit()
    await service.run(moved, "FAILED", bot="a")
    await service.start(moved, bot="b")
    await service.run(f"{array}[2]", bot="a")
    await service.start(f"{array}[3]", bot="b")
    reservation = await service.reservation(gang)
    for rank in (0, 1):
        await service.claim(reservation, placement=placement(rank, "c", "a"))

    assert await service.ids(bot="a", page_size=1) == [gang, array, moved]
    assert await service.ids(bot="a", states=["RUNNING"]) == [gang]
    assert await service.ids(bot="b", states=["RUNNING"]) == [array, moved]
    assert await service.ids(bot="a", parent=array) == [f"{array}[2]"]
    assert await service.ids(bot="b", parent=array, states=["RUNNING"]) == [f"{array}[3]"]
    assert await service.ids(bot="c", parent=moved) == await service.ids(bot="d") == []
    with refused("INVALID_ARGUMENT", "filter.bot"):
        await service.BatchCancelTasks(filter={"bot": "a"})
