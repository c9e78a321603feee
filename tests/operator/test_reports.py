from slotwise.client.specs import TaskSpec
from slotwise.common.ids import parse_task_id


def test_usage_reports_slot_hours_by_user_and_queue(desk):
    desk.configure("queues: {billed: {}}")
    ann = desk.farm.client(desk.farm.token("user", "ann"))
    task = ann.wait(ann.submit(TaskSpec(["true"], slots=2, queue="billed")))
    desk.farm.sql(
        "UPDATE task_result SET started_at = attempt_ended_at - interval '3 hours' WHERE key = %s",
        parse_task_id(task.id),
    )

    assert desk.farm.cli("usage").stdout.splitlines()[1].split()[:4] == [
        "ann",
        "billed",
        "6.00",
        "1",
    ]
    assert 1.5 < desk.farm.json("usage", "--since", "1h")[0]["slot_hours"] <= 2


def test_a_dead_letter_is_listed_and_retrying_it_submits_its_ended_task_again(desk):
    task = desk.submit("echo ran >> log")
    desk.until_succeeded(task)
    desk.farm.sql(
        "INSERT INTO dead_letter (kind, urgency, pool, task_key, error) "
        "VALUES ('enqueue', 0, 'default', %s, %s)",
        parse_task_id(task),
        "refused \x1b[2J",
    )
    assert desk.farm.cli("dead-letters").stdout.endswith("refused ?[2J\n")
    (letter,) = desk.farm.json("dead-letters", "list")
    assert letter["task_id"] == task
    assert desk.farm.cli("dead-letters", "--json", "list").stdout.startswith("[")

    desk.until_succeeded(desk.farm.cli("dead-letters", "retry", letter["id"]).stdout.strip())

    assert (desk.folder / "log").read_text() == "ran\nran\n"
    assert desk.farm.json("dead-letters") == []


def test_check_exits_1_and_names_the_task_that_breaks_an_invariant(desk):
    task = desk.submit("true", hold=True)
    key = parse_task_id(task)
    desk.farm.sql(
        "INSERT INTO task_result (key, state, queue, priority, ended_at) "
        "VALUES (%s, 'FAILED', 'default', 100, now())",
        key,
    )
    done = desk.farm.cli("check", check=False)
    desk.farm.sql("DELETE FROM task_result WHERE key = %s", key)

    assert done.returncode == 1
    assert task in done.stdout.partition("BROKEN")[2].splitlines()[1]
    assert "BROKEN" not in desk.farm.cli("check").stdout
