"""Fills in a task's templates with facts of the attempt, for its variables and paths."""

import re

from slotwise.bot.attempt import ClaimedAttempt
from slotwise.v1.task_pb2 import Template

# Linux refuses to start a program that has a variable of 128 KiB.
_MAX_VALUE_LENGTH = 100_000
_PLACEHOLDER = re.compile(r"%\{(\w+)(?:/([1-9][0-9]{0,8}))?(?::([0-9]{1,2}))?\}|%([JI])")
_SHORT_NAMES = {"J": "number", "I": "index"}


class AttemptFacts:
    """What templates can say about an attempt, as seen from this bot."""

    def __init__(self, attempt: ClaimedAttempt, bot_name: str) -> None:
        task, hosts = attempt.task, attempt.placement.allocation.hosts
        number, _, index = attempt.task_id.removesuffix("]").partition("[")
        self.slots = {host.host: host.resources.get("slots", 0) for host in hosts} or {bot_name: 1}
        """The slots on each host, in rank order."""
        self._hosts = list(self.slots)
        self._rank = attempt.placement.rank if hosts else 0
        self._facts: dict[str, object] = {
            "number": number,
            "index": index or 0,
            "attempt": attempt.number,
            "restarts": attempt.number - 1,
            "name": task.name,
            "user": task.user,
            "queue": task.queue,
            "submit_dir": task.submit_dir,
            "slots": sum(self.slots.values()),
            "host_count": len(self.slots),
            "percent": "%",
        }

    def fill(self, text: str, rank: int | None = None) -> str:
        """The text as seen from the host of that rank, by default this one."""
        rank = self._rank if rank is None else rank
        host = self._hosts[rank]
        facts = self._facts | {"rank": rank, "host": host, "host_slots": self.slots[host]}

        def value(placeholder: re.Match[str]) -> str:
            name, divisor, width, letter = placeholder.groups()
            fact = facts.get(name or _SHORT_NAMES[letter])
            if divisor:
                fact = fact // int(divisor) if isinstance(fact, int) else None
            return placeholder[0] if fact is None else str(fact).zfill(int(width or 0))

        return _PLACEHOLDER.sub(value, text)

    def variable(self, template: Template) -> str:
        """A variable's value. One that would be too long to start a program with is empty."""
        parts, length = [], 0
        for rank in [self._rank] if template.repeat == Template.ONCE else range(len(self._hosts)):
            part = self.fill(template.text, rank) + template.separator
            count = self.slots[self._hosts[rank]] if template.repeat == Template.EACH_SLOT else 1
            length += len(part.encode()) * count
            if length > _MAX_VALUE_LENGTH:
                return ""
            parts.append(part * count)
        return "".join(parts).removesuffix(template.separator)
