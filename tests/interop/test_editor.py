"""Vim, inside a running task, through a real terminal."""

from slotwise.client import TaskSpec
from tests.relays.support import Screen, running
from tests.support.shell import find_tool


def test_a_file_is_edited(farm):
    vim = [find_tool("vim"), "--clean", "-n", "-i", "NONE", "notes.txt"]
    (farm.folder / "notes.txt").write_text("first line\n")
    with (
        running(farm.client(), TaskSpec(["sleep", "600"], cwd=farm.folder)) as task_id,
        Screen(farm, "exec", task_id, "-it", "--", *vim) as screen,
    ):
        screen.expect("first line")
        screen.type("osecond line\x1b:echo &lines * &columns\r")
        screen.expect("3000")
        screen.type(":wq\r")
        assert screen.exit_code() == 0
        assert screen.is_restored
    assert (farm.folder / "notes.txt").read_text() == "first line\nsecond line\n"
