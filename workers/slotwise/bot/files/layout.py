"""Putting together all that goes in one attempt's scratch directory."""

from collections.abc import Iterable

from slotwise.common.errors import InputError, quoted
from slotwise.common.files import relative_path
from slotwise.common.inputs import check_entries
from slotwise.common.scratch import is_within
from slotwise.v1.files_pb2 import CarriedFiles
from slotwise.v1.task_pb2 import File, Task


class LayoutError(Exception):
    """The task's files can't be put together, on this bot or on any other."""


def lay_out(task: Task, inputs: Iterable[File], carried: CarriedFiles) -> list[File]:
    """Returns the entries to make, which include an empty folder for each cache."""
    try:
        return _lay_out(task, inputs, carried)
    except InputError as error:
        raise LayoutError(str(error)) from None


def _lay_out(task: Task, inputs: Iterable[File], carried: CarriedFiles) -> list[File]:
    entries: dict[str, File] = {}
    for entry in (*inputs, *carried.passed):
        first = entries.setdefault(relative_path(entry.path), entry)
        if first is not entry and _content(first) != _content(entry):
            raise InputError(f"two different files would be {quoted(entry.path)}")
    if carried.checkpoint:
        entries = {at: one for at, one in entries.items() if not is_within(at, task.checkpoint)}
        entries |= {relative_path(one.path): one for one in carried.checkpoint}
    for folder in map(relative_path, task.caches.values()):
        for path, entry in entries.items():
            if is_within(path, folder) and (path, entry.kind) != (folder, File.FOLDER):
                raise InputError(f"the input {quoted(path)} is where a cache goes; exclude it")
        entries[folder] = File(path=folder, kind=File.FOLDER)
    for path in _parents([task.checkpoint]) & entries.keys():
        if entries[path].kind != File.FOLDER:
            raise InputError(f"the checkpoint is below {quoted(path)}, which is not a folder")
    # A folder that was shipped empty may have gained files.
    parents = _parents(entries)
    whole = [one for at, one in entries.items() if one.kind != File.FOLDER or at not in parents]
    check_entries(whole)
    return whole


def _content(entry: File) -> object:
    return entry.kind, entry.sha256, entry.executable, entry.target


def _parents(paths: Iterable[str]) -> set[str]:
    parents: set[str] = set()
    for path in paths:
        while (path := path.rpartition("/")[0]) and path not in parents:
            parents.add(path)
    return parents
