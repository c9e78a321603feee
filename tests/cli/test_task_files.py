import dataclasses

import pytest

from slotwise.cli import taskfile
from slotwise.client import InputError, TaskSpec
from slotwise.client.specs import to_message


@pytest.fixture
def read(tmp_path):
    def read(content, **overrides):
        path = tmp_path / "tasks.yaml"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [to_message(spec) for spec in taskfile.read_task_file(str(path), overrides)]

    return read


def test_a_file_can_say_all_that_python_can():
    fields = {field.name for field in dataclasses.fields(TaskSpec)}
    assert set(taskfile._Task.model_fields) == fields


def test_slices_add_to_the_tasks_dimensions_and_override_the_rest(read):
    (task,) = read("""
        command: make -j4
        slots: 4
        dimensions: {os: Linux}
        slices:
          - {dimensions: cache=warm, expire: 30s}
          - {slots: "2,4", wait_for_capacity: true}
    """)
    warm, other = task.slices
    assert (warm.dimensions, warm.slots, warm.expire.seconds) == (["os=Linux", "cache=warm"], 4, 30)
    assert (other.dimensions, other.slots, other.max_slots) == (["os=Linux"], 2, 4)
    assert other.wait_for_capacity and not other.HasField("expire")


def test_the_command_line_beats_a_task_which_beats_the_defaults(read):
    (task,) = read(
        """
        defaults: {queue: a, retries: 1, priority: 200, tags: x, env: {A: 1, B: 1}}
        tasks: [{command: [go], queue: b, retries: 2, tags: y, env: {B: 2}}]
        """,
        queue="c",
        tags=["z"],
    )
    assert (task.queue, task.retries, task.priority, task.tags) == ("c", 2, 200, ["x", "y", "z"])
    assert dict(task.env) == {"A": "1", "B": "2"}


@pytest.mark.parametrize(
    "content",
    [
        "command: [echo, 007, 8.10, true]\nretries: 2\n",
        "\ufeffcommand: echo 007 8.10 true\r\n\r\nretries: 2  \r\nname:\r\n",
        '{\n\t"command": ["echo", "007", "8.10", "true"],\n\t"retries": 2\n}',
        "- {command: echo 007 8.10 true, retries: 2}",
    ],
)
def test_files_read_alike_however_they_were_saved(read, content):
    (task,) = read(content)
    assert (task.command, task.retries) == (["echo", "007", "8.10", "true"], 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "a task needs a command"),
        ("tasks: []", "has no tasks"),
        ("command: a\ntime_limt: 1h", "line 2: time_limt: unknown key; did you mean 'time_limit'"),
        ("command: a\nslices:\n- {}\n- expire: soon", "line 4: slices[1].expire: 'soon' is not"),
        ("defaults:\n  grace: x\ntasks: [{command: a}]", "line 2: defaults.grace: 'x' is not"),
        ("command: a | b", "line 1: command: '|' needs a shell"),
        ("command: |\n  a\n  b\n", "a second line needs a shell"),
        ("- {name: build, command: a}\n- {command: a, after: biuld}", "did you mean 'build'"),
        ("- {name: a, command: a, after: b}\n- {name: b, command: a, after: a}", "form a cycle"),
        (
            "- {name: a, command: a}\n- {name: a, command: a}\n- {command: a, after: a}",
            "2 tasks are",
        ),
        ("- {name: 12, command: a}\n- {command: a, after: 12}", "both an id and a name"),
        ("command: a".encode("utf-16"), "line 1 is not UTF-8"),
        (b"\xef\xbb\xbfcommand: a\n\xe9", "line 2 is not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(read, content, cause):
    with pytest.raises(InputError) as raised:
        read(content)
    assert cause in str(raised.value)
