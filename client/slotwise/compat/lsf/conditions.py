"""`-w`: conditions on other jobs, joined by `&&`."""

import re
from typing import NamedTuple

from slotwise.client import Client, task_filter
from slotwise.common.errors import InputError, quoted
from slotwise.compat.lsf.jobs import expand_id, find_jobs
from slotwise.v1.task_pb2 import Dependency

_CONDITIONS = {"done": Dependency.SUCCESS, "ended": Dependency.ANY, "exit": Dependency.FAILURE}
_JOB = r""""[^"]+"|'[^']+'|[^\s()&|!,"'\[]+(?:\[[^\]]*\])?"""
_TERM = re.compile(
    rf"[\s(]*+(?:(?P<kind>\w+)\s*\(\s*(?P<job>{_JOB})\s*(?P<more>,[^)]*)?\)|(?P<bare>{_JOB}))"
    r"[\s)]*+(?:&&(?!\s*$)|$)"
)


class WaitCondition(NamedTuple):
    kind: Dependency.Condition.ValueType
    job: str
    """An id, or a name, which may be in quotes."""


def parse_conditions(text: str) -> list[WaitCondition]:
    unquoted = re.sub(r""""[^"]*"|'[^']*'""", "", text)
    if operator := re.search(r"\|\||!(?!=)", unquoted):
        raise InputError(f"-w does not support {operator[0]}; join conditions with && only")
    conditions = []
    position = 0
    while position < len(text):
        term = _TERM.match(text, position)
        if not term or unquoted.count("(") != unquoted.count(")"):
            raise InputError(f"-w: cannot read {quoted(text[position:])}; write it like done(12)")
        kind = (term["kind"] or "done").lower()
        if kind not in _CONDITIONS:
            raise InputError(f"-w does not support {quoted(kind)}; it takes done, ended and exit")
        if term["more"]:
            raise InputError(f"-w does not support a test of the exit code in {kind}()")
        conditions.append(WaitCondition(_CONDITIONS[kind], term["job"] or term["bare"]))
        position = term.end()
    return conditions


def dependencies(client: Client, conditions: list[WaitCondition]) -> list[Dependency]:
    return [
        Dependency(id=task_id, condition=condition.kind)
        for condition in conditions
        for task_id in _ids(client, condition.job)
    ]


def _ids(client: Client, job: str) -> list[str]:
    if job.strip("\"'").endswith("[*]"):
        raise InputError("-w does not support [*], which pairs the elements of two arrays")
    name, bracket, indexes = job.strip("\"'").partition("[")
    numbers = [name] if name.isdigit() and job[0] not in "\"'" else _named(client, name)
    return [one for number in numbers for one in expand_id(number + bracket + indexes)]


def _named(client: Client, name: str) -> list[str]:
    """The caller's recent jobs of that name; failing those, the last one."""
    if recent := find_jobs(client, name=name, with_finished=True):
        return [task.id for task in recent]
    if name:
        for task in client.list_tasks(task_filter(user=client.user_name(), name=name)):
            return [task.id]
    if name.isdigit():
        return [name]
    raise InputError(f"-w: {quoted(name)}: No matching job found. Job not submitted.")
