"""Which tasks a bot of an earlier release can run.

Protobuf drops the fields that a bot does not know, so it would run something other than what was
asked. Each bot therefore says in its claims which version of a task it understands.
"""

from slotwise.v1.task_pb2 import Task

TASK_VERSION = 1
"""Raise it with each release that gives bots more to do. A bot that states none has version 0."""

# `umask`, `submit_env` and `submit_dir_stamp` are left out, as clients set them unasked.
_OPTIONS_OF_1 = frozenset(
    """
    script prologue epilogue stdin_file merge_streams make_folders make_cwd env_templates
    interactive tty warning_signal cpu_limit image caches checkpoint
    """.split()  # noqa: SIM905
)


def unknown_options(task: Task, version: int) -> list[str]:
    """Returns what the task asks for that a bot of this version would ignore."""
    if version >= 1:
        return []
    unknown = [field.name for field, _ in task.ListFields() if field.name in _OPTIONS_OF_1]
    if any(file.kind for file in task.inputs):
        unknown.append("links, empty folders or a list in inputs")
    if any(dependency.passes_files for dependency in task.after):
        unknown.append("input_from")
    if "%{" in task.stdout_file.path or "%{" in task.stderr_file.path:
        unknown.append("a template in an output path")
    return unknown
