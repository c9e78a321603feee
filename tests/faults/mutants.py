"""Shows that the fault suite can fail: `python -m tests.faults.mutants [NAME ...]`.

Each mutant is a temporary copy of the source with one guard taken out. It exits 0 only if the suite
catches every one.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
_SOURCES = ("client", "common", "migrations", "protos", "service", "workers")


@dataclass(frozen=True)
class Mutant:
    path: str
    edits: dict[str, str]
    options: str
    """For the suite: the faults that this guard is there for."""
    symptom: str
    """The check that must break."""

    def applied_to(self, source):
        for old, new in self.edits.items():
            assert source.count(old) == 1, f"{self.path} no longer has one {old!r}"
            source = source.replace(old, new)
        return source


MUTANTS = {
    # A replaced leader can still commit. The recording's primary key would stop most such commits.
    "epoch": Mutant(
        "service/slotwise/backend/store/leadership.py",
        {"writes.add(_FENCE, pool=pool, epoch=epoch)": "pass"},
        "--tasks 6000 --faults 8 --gap 9 --only stall-leader-commits --no-recording",
        "check under faults",
    ),
    # A claim wins although its reservation was replaced, or another bot has the task.
    "claim": Mutant(
        "service/slotwise/tasks/transitions/claims.py",
        {
            "not _same(row.secret, request.payload.claim_secret)": "False",
            "not _same(member.attempt_token, request.attempt_token)": "False",
        },
        "--tasks 500 --faults 8 --gap 10 --only strand-claims",
        "promise 2",
    ),
    # A result that the bot has not delivered dies with it.
    "outbox": Mutant(
        "workers/slotwise/bot/keeper/files/custody.py",
        {"self._request is None or self._ended is None:": "True:"},
        "--tasks 500 --faults 8 --gap 3 --only kill-bot-with-results",
        "promise 5",
    ),
    # A lease ahead is claimed as it arrives, and not when the command before it has ended.
    "turn": Mutant(
        "workers/slotwise/bot/protocol/lines.py",
        {"if line.holder:": "if False:"},
        "--tasks 500 --faults 8 --gap 4 --only kill-bot-with-leases-ahead",
        "leases ahead",
    ),
}


def is_caught(mutant, seed):
    with tempfile.TemporaryDirectory(prefix="slotwise-mutant-") as folder:
        copy = Path(folder)
        for name in (*_SOURCES, "tests"):
            shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
        (copy / mutant.path).write_text(mutant.applied_to((ROOT / mutant.path).read_text()))
        done = subprocess.run(
            [sys.executable, "-m", "tests.faults", *mutant.options.split(), "--seed", str(seed)],
            cwd=copy,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(copy / one) for one in _SOURCES)},
            stdout=subprocess.PIPE,
            text=True,
        )
    print(done.stdout, flush=True)
    return f"{mutant.symptom}: BROKEN" in done.stdout


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults.mutants")
    parser.add_argument("names", nargs="*", help=f"of: {', '.join(MUTANTS)}; by default all")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if unknown := set(options.names) - MUTANTS.keys():
        parser.error(f"there is no mutant {unknown.pop()!r}")
    caught = {name: is_caught(MUTANTS[name], options.seed) for name in options.names or MUTANTS}
    for name, verdict in caught.items():
        print(f"the mutant {name}: {'caught' if verdict else 'NOT CAUGHT'}")
    return 0 if all(caught.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
