"""The digest by which `reuse` tells that two tasks are identical."""

import hashlib
import re
from collections.abc import Iterable
from typing import Final

from slotwise.v1.task_pb2 import File, Task

_NO_BEARING: Final = """
    id create_time retry_of name tags project notify notify_on queue priority hold begin_time after
    singleton retries retry_on no_rerun submit_dir submit_dir_stamp submit_env exclude
    """.split()  # noqa: SIM905
"""The fields that can't change a result. Every other counts, as does any that is added later."""

_OWN_FIELD = re.compile(r"%\{(name|queue|submit_dir|user)(?::[0-9]{1,2})?\}")


def stream_paths(task: Task) -> list[str]:
    """The templates of the files that its streams come from or go to."""
    return [task.stdin_file, task.stdout_file.path, task.stderr_file.path]


def with_own_fields(task: Task, template: str) -> str:
    """A template with the placeholders filled in that stand for fields of the task."""
    return _OWN_FIELD.sub(lambda placeholder: getattr(task, placeholder[1]), template)


def digest_of(task: Task, passed: Iterable[File]) -> str:
    """A hash of a task and of the files that it is passed. An array's elements add their index."""
    same = Task()
    same.CopyFrom(task)
    for name in (*_NO_BEARING, "inputs"):
        same.ClearField(name)  # type: ignore[arg-type]
    for template in (*stream_paths(task), *(one.text for one in task.env_templates.values())):
        # A field that a template shows to the command can change the result after all.
        for name in _OWN_FIELD.findall(template):
            setattr(same, name, getattr(task, name))
    if not task.env_templates:
        # Only a template can tell an element of the other indexes.
        same.ClearField("array")
    for part in same.slices:
        part.ClearField("expire")
        part.ClearField("wait_for_capacity")
        part.dimensions.sort()
    same.collect.sort()
    digest = hashlib.sha256(hashlib.sha256(same.SerializeToString(deterministic=True)).digest())
    for files in (sorted(task.inputs, key=lambda one: one.path), passed):
        for one in files:
            digest.update(hashlib.sha256(one.SerializeToString()).digest())
    return digest.hexdigest()
