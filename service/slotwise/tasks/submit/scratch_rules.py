"""Checks on the options that put files in a task's scratch directory, and on `reuse`."""

import itertools
import re

from slotwise.common.errors import InputError, quoted
from slotwise.common.files import relative_path
from slotwise.common.images import has_digest, path_of
from slotwise.common.scratch import has_own_files, is_within
from slotwise.server.checks import check_count
from slotwise.server.errors import invalid, reading
from slotwise.tasks.files.digests import stream_paths, with_own_fields
from slotwise.v1.task_pb2 import Dependency, Task

MAX_CACHES = 16
_CACHE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")


def check_scratch_options(task: Task) -> None:
    """Refuses options that don't go together, and puts their paths in plain form."""
    if has_own_files(task):
        if task.cwd:
            cause = "a task with inputs, a cache or a checkpoint runs in its scratch directory"
            raise invalid("task.cwd", cause)
        _check_passing(task)
        _check_paths(task)
    if task.reuse:
        _check_reuse(task)


def check_source(source: Task, name: str, field: str) -> None:
    if not source.collect:
        raise invalid(field, f"task {name} collects no files, so it has none to pass on")


def _check_passing(task: Task) -> None:
    for one in task.after:
        if one.passes_files and (one.condition > Dependency.SUCCESS or one.group or one.paired):
            raise invalid("task.after", "only a plain dependency on a success can pass files")


def _check_paths(task: Task) -> None:
    if task.checkpoint:
        with reading("task.checkpoint"):
            task.checkpoint = relative_path(task.checkpoint)
    with reading("task.caches"):
        check_count(list(task.caches), MAX_CACHES)
        for name, path in list(task.caches.items()):
            if not _CACHE_NAME.fullmatch(name):
                raise InputError(f"{quoted(name)} is not a name of up to 100 of A-Z a-z 0-9 _ . -")
            task.caches[name] = relative_path(path)
        paths = filter(None, [task.checkpoint, *task.caches.values()])
        for path, folder in itertools.permutations(paths, 2):
            if is_within(path, folder):
                raise InputError(f"{quoted(path)} and {quoted(folder)} overlap")


def _check_reuse(task: Task) -> None:
    if task.cwd or (task.submit_dir and not has_own_files(task)):
        cause = "it would run in a shared directory, whose files the farm can't see; give it inputs"
        raise invalid("task.reuse", cause)
    if task.interactive or task.tty:
        raise invalid("task.reuse", "the farm can't know what an interactive task will read")
    paths = [with_own_fields(task, template) for template in stream_paths(task)]
    if image_path := path_of(task.image):
        paths.append(image_path)
    elif task.image and not has_digest(task.image):
        cause = f"the image {quoted(task.image)} could change unseen; name it as NAME@sha256:DIGEST"
        raise invalid("task.reuse", cause)
    for path in paths:
        if path.startswith("/") or ".." in path.split("/"):
            raise invalid("task.reuse", f"{quoted(path)} is outside the scratch directory")
