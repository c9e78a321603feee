"""`-w`: conditions on other jobs, joined by `&&` and `||`."""

import re
from typing import NamedTuple

from slotwise.client import Client, task_filter
from slotwise.common.errors import InputError, quoted
from slotwise.compat.lsf.jobs import expand_id, find_jobs
from slotwise.v1.task_pb2 import Dependency

_KINDS = {
    "done": Dependency.SUCCESS,
    "ended": Dependency.ANY,
    "exit": Dependency.FAILURE,
    "started": Dependency.STARTED,
}
_JOB = r""""[^"]+"|'[^']+'|[^\s()&|!,"'\[]+(?:\[[^\]]*\])?"""
_TERM = re.compile(
    rf"(?P<kind>\w+)\s*\(\s*(?P<job>{_JOB})\s*(?P<more>,[^)]*)?\)|(?P<bare>(?>{_JOB}))(?!\s*\()"
)
_MAX_DEPTH = 32
_MAX_DEPENDENCIES = 10_000


class Term(NamedTuple):
    kind: Dependency.Condition.ValueType
    job: str
    """An id, or a name, which may be in quotes."""


class Joined(NamedTuple):
    operator: str
    parts: list["Condition"]


Condition = Term | Joined


class _Parser:
    def __init__(self, text: str) -> None:
        self.rest = text.strip()

    def joined(self, operator: str, depth: int) -> Condition:
        parts: list[Condition] = []
        while not parts or self._take(operator):
            parts.append(self.joined("&&", depth) if operator == "||" else self._single(depth))
        return Joined(operator, parts) if parts[1:] else parts[0]

    def _single(self, depth: int) -> Condition:
        if depth < _MAX_DEPTH and self._take("("):
            inner = self.joined("||", depth + 1)
            if not self._take(")"):
                raise self.unreadable()
            return inner
        if self._take("!"):
            raise InputError("-w does not support !")
        if not (term := _TERM.match(self.rest)):
            raise self.unreadable()
        self._take(term[0])
        kind = (term["kind"] or "done").lower()
        if kind not in _KINDS:
            raise InputError(f"-w does not support {quoted(kind)}; it takes {', '.join(_KINDS)}")
        if term["more"]:
            raise InputError(f"-w does not support a test of the exit code in {kind}()")
        return Term(_KINDS[kind], term["job"] or term["bare"])

    def _take(self, text: str) -> bool:
        if found := self.rest.startswith(text):
            self.rest = self.rest[len(text) :].lstrip()
        return found

    def unreadable(self) -> InputError:
        return InputError(f"-w: cannot read {quoted(self.rest)}; write it like done(12)")


def parse_condition(text: str) -> Condition:
    parser = _Parser(text)
    condition = parser.joined("||", 0)
    if parser.rest:
        raise parser.unreadable()
    return condition


def dependencies(client: Client, condition: Condition) -> list[Dependency]:
    return [
        Dependency(
            id=one.id, condition=one.condition, paired=one.paired, group=number * (len(group) > 1)
        )
        for number, group in enumerate(_groups(client, condition), 1)
        for one in group
    ]


def _groups(client: Client, condition: Condition) -> list[list[Dependency]]:
    """The condition as groups of alternatives, of which each must have one that is met."""
    if isinstance(condition, Term):
        return [[one] for one in _each_job(client, condition)]
    first, *others = (_groups(client, part) for part in condition.parts)
    for other in others:
        if condition.operator == "&&":
            first += other
            continue
        size = sum(map(len, first)) * len(other) + sum(map(len, other)) * len(first)
        if size > _MAX_DEPENDENCIES:
            raise InputError(f"-w: this comes to over {_MAX_DEPENDENCIES:,} dependencies")
        first = [left + right for left in first for right in other]
    return first


def _each_job(client: Client, term: Term) -> list[Dependency]:
    name, bracket, indexes = term.job.strip("\"'").partition("[")
    is_paired = indexes == "*]"
    numbers = [name] if name.isdigit() and term.job[0] not in "\"'" else _named(client, name)
    return [
        Dependency(id=task_id, condition=term.kind, paired=is_paired)
        for number in numbers
        for task_id in expand_id(number if is_paired else number + bracket + indexes)
    ]


def _named(client: Client, name: str) -> list[str]:
    """The caller's recent jobs of that name; failing those, the last one."""
    if name and (recent := find_jobs(client, {"-J": [name]}, with_finished=True)):
        return [task.id for task in recent]
    if name:
        for task in client.list_tasks(task_filter(user=client.user_name(), name=name)):
            return [task.id]
    if name.isdigit():
        return [name]
    raise InputError(f"-w: {quoted(name)}: No matching job found. Job not submitted.")
