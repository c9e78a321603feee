"""One file that the commands and the faults append to, so its lines are in the order of events."""

import time
from collections import defaultdict
from dataclasses import dataclass


@dataclass(slots=True)
class Run:
    """One start of a command. It was certainly running from line `first` to line `last`."""

    task_id: str
    attempt: int
    rank: int
    hosts: list[str]
    slots: int
    first: int
    last: int
    finished: bool = False
    signs_while_suspended: int = 0

    @property
    def host(self):
        return self.hosts[self.rank]


class Journal:
    def __init__(self, path):
        self.path = path
        path.touch()

    def note(self, text):
        self._append(f"note {text}")

    def note_suspended(self, task_id, attempt):
        self._append(f"suspended {task_id} {attempt}")

    def note_resuming(self, task_id, attempt):
        self._append(f"resuming {task_id} {attempt}")

    def note_time(self):
        """For whoever holds the journal against the logs. No check reads it."""
        self._append(f"time {time.time():.3f}")

    def _append(self, line):
        with self.path.open("a") as file:
            file.write(f"{line}\n")

    def read(self):
        """The runs, and the numbers of the lines that each note is on."""
        runs, latest, notes, suspended = [], {}, defaultdict(list), set()
        for number, line in enumerate(self.path.read_text().splitlines()):
            event, *words = line.split()
            key = tuple(words[:4])
            match event:
                case "start":
                    task_id, attempt, rank, _, hosts, slots = words
                    share = int(slots.split(",")[int(rank)])
                    place = (int(rank), hosts.split(","), share)
                    latest[key] = Run(task_id, int(attempt), *place, number, number)
                    runs.append(latest[key])
                case "alive" | "end":
                    run = latest[key]
                    run.last, run.finished = number, event == "end"
                    run.signs_while_suspended += key[:2] in suspended
                case "suspended":
                    suspended.add(key)
                case "resuming":
                    suspended.remove(key)
                case "note":
                    notes[" ".join(words)].append(number)
        return runs, notes
