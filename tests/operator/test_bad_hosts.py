"""A bot that fails what the others run, and a maintenance window, from the command line."""

from slotwise.client.specs import TaskSpec
from slotwise.v1.task_pb2 import Task
from tests.support.waiting import wait_until


def test_an_array_succeeds_though_one_of_two_bots_lacks_its_program(make_farm, tmp_path):
    programs = tmp_path / "programs"
    programs.mkdir()
    (programs / "solver").write_text("#!/bin/sh\n")
    (programs / "solver").chmod(0o755)
    farm = make_farm(bots=0)
    farm.add_bot(name="bad", slots=4, wait=False)
    farm.add_bot(name="good", slots=1, env={"PATH": f"{programs}:/usr/bin:/bin"})
    client = farm.client()

    array = client.submit(TaskSpec(["solver"], array="1-30", retries=2, export="none"))

    assert client.wait(array, timeout=120).state == Task.SUCCEEDED
    failed_there = farm.json("ls", array, "--bot", "bad")
    assert len(failed_there) >= 3
    assert {task["attempts"][-1]["bot"] for task in failed_there} == {"good"}
    (warning,) = wait_until(lambda: [w for w in farm.json("status")["warnings"] if "aside" in w])
    assert warning.startswith("the bot bad ") and "then succeeded elsewhere" in warning


def test_why_names_a_window_and_says_when_the_task_will_start(desk):
    said = desk.farm.cli("drain", "bot*", "--at", "+1h", "--for", "4h", "--reason", "new fans")
    try:
        assert "3 bots have maintenance from" in said.stderr
        assert "for 4h (new fans)" in desk.farm.cli("bots").stdout
        long, late = desk.submit("true", time_limit="2h"), desk.submit("true", begin="+9h")
        desk.until_succeeded(desk.submit("true", time_limit="10m", begin="+0.2s"))
        desk.until_pending_for(long, "MAINTENANCE")
        desk.until_pending_for(late, "BEGIN_TIME")
        why = desk.farm.cli("why", long).stdout
        assert "(new fans)" in why and "Estimated start" in why
    finally:
        desk.farm.cli("undrain", "bot*")
    desk.until_succeeded(long)
