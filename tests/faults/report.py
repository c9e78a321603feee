"""What a run of the fault suite found."""

import traceback
from collections import Counter
from dataclasses import dataclass, field

from slotwise.v1.task_pb2 import Attempt, Task
from tests.faults import promises

_EXAMPLES = 5


@dataclass
class Report:
    figures: dict = field(default_factory=dict)
    violations: dict = field(default_factory=dict)
    """What breaks each check. Empty for one that holds."""

    @property
    def failures(self):
        return {name: found for name, found in self.violations.items() if found}

    def check(self, name, find, *arguments):
        """Adds what `find` gives. If it raises, the check is broken and the others still run."""
        found = self.violations.setdefault(name, [])
        try:
            found.extend(find(*arguments) or ())
        except Exception:
            found.append(traceback.format_exc())

    def text(self, examples=_EXAMPLES):
        lines = [f"{name}: {_spelled(value)}" for name, value in self.figures.items()]
        for name, found in self.violations.items():
            lines.append(f"{name}: BROKEN, {len(found):,} times" if found else f"{name}: holds")
            lines += [f"    {one}" for one in found[:examples]]
        return "\n".join(lines)

    __str__ = text


def _spelled(value):
    if isinstance(value, dict):
        return ", ".join(f"{name} {_spelled(one)}" for name, one in sorted(value.items()))
    return f"{value:,}" if isinstance(value, int) else value


def figures_of(evidence, left_on_disk):
    tasks = [task for task in evidence.tasks.values() if not task.array_counts]
    attempts = [attempt for task in tasks for attempt in task.attempts]
    finished = left_on_disk & {(run.task_id, run.attempt) for run in evidence.runs if run.finished}
    (healed_line,) = evidence.notes["healed"]
    whole_relays = sum(relay.is_whole for relay in evidence.relays)
    return {
        "tasks": len(tasks),
        "tasks by state": dict(Counter(Task.State.Name(task.state) for task in tasks)),
        "attempts by state": dict(Counter(Attempt.State.Name(one.state) for one in attempts)),
        "commands started": len(evidence.runs),
        "commands started before the last fault healed": sum(
            run.first < healed_line for run in evidence.runs
        ),
        "cancelled while pending": sum(
            not (reply.attempts or reply.array_counts) for reply in evidence.cancel_replies.values()
        ),
        "results that came late": sum("came later" in one.message for one in attempts),
        "results from a killed bot's disk": len(finished),
        "results with files from a killed bot's disk": len(finished & evidence.wrong_files.keys()),
        "unclaimed leases ahead on killed bots": len(promises.unclaimed_on_killed_bots(evidence)),
        "outputs compared": len(evidence.outputs),
        "attempts whose files were compared": len(evidence.wrong_files),
        "relays that were whole": whole_relays,
        "relays that broke": len(evidence.relays) - whole_relays,
        "most in use at once": {
            name: f"{peak} of {cap}"
            for name, (peak, cap) in promises.peaks(evidence).items()
            if "throttle" not in name
        },
    }
