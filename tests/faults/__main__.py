"""The fault suite by hand: `python -m tests.faults --tasks 100000 --faults 200 --seed 1`."""

import argparse
import gc
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

from tests.faults import namespaces
from tests.faults.faults import KINDS
from tests.faults.suite import Options, run_suite
from tests.support.shell import REPOSITORY


def _positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def main():
    kinds = {kind.name: kind for kind in KINDS}
    parser = argparse.ArgumentParser(
        prog="python -m tests.faults", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    option = parser.add_argument
    option("--tasks", type=_positive, default=10_000, help="how many to submit, at least")
    option("--faults", type=_positive, help="how many to inject; by default one of each kind")
    option("--seed", type=int, default=1, help="fixes the tasks, the faults and their times")
    option("--gap", type=float, default=2.7, help="the mean seconds between two faults")
    option("--only", nargs="+", choices=kinds, metavar="KIND", help=f"of: {', '.join(kinds)}")
    option("--store", action="store_true", help="use MinIO, from `make tools`, as an object store")
    option("--session", type=_positive, default=12, help="the seconds after which a bot is lost")
    option("--no-recording", action="store_true", help="turn the backends' recording off")
    option("--keep", type=Path, metavar="FOLDER", help="for the logs, journal and recording")
    options = parser.parse_args()
    say = partial(print, file=sys.stderr, flush=True)
    is_inside = namespaces.go_inside()
    minio = shutil.which("minio", path=REPOSITORY / ".tools/bin") or shutil.which("minio")
    if options.store and not (minio and is_inside):
        parser.error("--store needs MinIO, and the right to make a network namespace")
    lacks = {"store": not options.store and "--store", "disks": not is_inside and "root"}
    chosen = []
    for kind in (kinds[name] for name in options.only or kinds):
        if lack := lacks.get(kind.needs):
            say(f"{kind.name} is left out, as it needs {lack}")
        else:
            chosen.append(kind)
    if not chosen:
        parser.error("no fault is left")
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # The proxies share this process, and would stand still while the collector scans the tasks.
    gc.set_threshold(50_000, 20, 100)
    report = run_suite(
        Options(
            tasks=options.tasks,
            fault_count=options.faults or len(chosen),
            seed=options.seed,
            gap_seconds=options.gap,
            kinds=chosen,
            session_seconds=options.session,
            recording=not options.no_recording,
            minio=minio if options.store else None,
            keep=options.keep,
        ),
        say,
    )
    print(report)
    return 1 if report.failures else 0


if __name__ == "__main__":
    sys.exit(main())
