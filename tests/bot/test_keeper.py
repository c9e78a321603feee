"""What a keeper knows of a task, and what it loads."""

import marshal
import subprocess
import sys

from slotwise.bot.keeper.task_view import seconds, view_task
from slotwise.bot.keeper_control.task_fields import task_defaults, task_fields
from slotwise.v1.task_pb2 import Task


def as_a_keeper_sees(task):
    return view_task(*marshal.loads(marshal.dumps((task_fields(task), task_defaults()))))


def test_a_keeper_reads_any_option_of_a_task():
    stamp = {"inode": 5, "files": [{"path": "a"}]}
    task = Task(tags=["x"], retries=2, grace={"nanos": 500_000_000}, submit_dir_stamp=stamp)
    seen = as_a_keeper_sees(task)
    assert (seen.tags, seen.retries, seconds(seen.grace)) == (["x"], 2, 0.5)
    assert [(file.path, file.size_bytes) for file in seen.submit_dir_stamp.files] == [("a", 0)]


def test_an_option_that_is_not_set_reads_as_its_default():
    seen = as_a_keeper_sees(Task(grace={}))
    assert (seen.collect, seen.stdout_file.path, seen.submit_dir_stamp.files) == ([], "", [])
    assert (seen.HasField("grace"), seen.HasField("time_limit")) == (True, False)


def test_a_keeper_loads_nothing_heavy():
    program = "import sys, slotwise.bot.keeper.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"asyncio", "google.protobuf", "grpc", "hashlib", "json", "structlog"} & {*modules}
