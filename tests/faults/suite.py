"""One run of the fault suite: load and faults, then healing, draining and the checks."""

import pickle
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from random import Random

from google.protobuf.empty_pb2 import Empty

from slotwise.client import Client, SlotwiseError
from slotwise.client.retries import is_transient
from slotwise.local.postgres_programs import find_programs
from slotwise.v1.pools_pb2 import ApplyFarmRequest, GetPoolUsageRequest
from tests.faults import faults, injector, leases_ahead, promises
from tests.faults.gathering import gather, logged_errors
from tests.faults.report import Report, figures_of
from tests.faults.rig import PATIENCE_SECONDS, running_rig
from tests.faults.visits import Visitor
from tests.faults.workload import FARM_FILE, Workload, plan_rounds

_SLOTS = 12
_STUCK_SECONDS = 120
"""A healed farm whose backlog stands still for this long has failed to drain."""
_SLOW_COMMAND_SECONDS = 1800
_MAX_AUDIT_REST_SECONDS = 60
_CANCELLERS = 4
_CLOCK_SECONDS = 0.25
_PROGRESS_SECONDS = 20
_LONG_RUN_FAULTS = 100
_MUST_HAPPEN = (
    "cancelled while pending",
    "outputs compared",
    "attempts whose files were compared",
    "suspensions confirmed",
    "relays that were whole",
    "leases ahead that took over a room",
    "leases ahead given back",
)
"""A long run in which one of these figures is zero has proved nothing about it."""


@dataclass(frozen=True)
class Options:
    tasks: int
    fault_count: int
    seed: int
    gap_seconds: float
    kinds: list
    session_seconds: int = 12
    recording: bool = True
    minio: str | None = None
    """The program for an object store."""
    keep: Path | None = None
    """A folder for the logs, journal and recording. A broken run keeps them in any case."""

    def settings(self):
        return {
            "SLOTWISE_SESSION_TIMEOUT": f"{self.session_seconds}s",
            "SLOTWISE_ACK_TIMEOUT": f"{self.session_seconds}s",
            "SLOTWISE_LEADER_TIMEOUT": f"{faults.LEADER_SECONDS}s",
            "SLOTWISE_REGROUP_TIMEOUT": "2s",
            "SLOTWISE_CLAIM_WITHIN": "2s",
            "SLOTWISE_QUEUE_LEASE": "3s",
            "SLOTWISE_SWEEP_INTERVAL": "2s",
            "SLOTWISE_RECORDING": str(self.recording),
        }


def run_suite(options, say=print):
    needs = {kind.needs for kind in options.kinds}
    with (
        running_rig(
            apis=injector.APIS,
            backends=injector.BACKENDS,
            workers=injector.WORKERS,
            bots=injector.BOTS,
            slots=_SLOTS,
            settings=options.settings(),
            minio=options.minio,
            replica="replica" in needs,
            fillable="disks" in needs,
        ) as rig,
        Client(rig.server, rig.farm.admin_token, retry_seconds=_SLOW_COMMAND_SECONDS) as client,
    ):
        return _Suite(rig, client, options, say).run()


class _Suite:
    def __init__(self, rig, client, options, say):
        self._rig, self._farm, self._client, self._options = rig, rig.farm, client, options
        timing = (options.gap_seconds, options.session_seconds)
        plan = injector.plan_faults(
            Random(options.seed), options.fault_count, *timing, options.kinds
        )
        self._planned_seconds = seconds = max(fault.end_seconds for fault in plan)
        rounds = plan_rounds(Random(options.seed), options.tasks, seconds, options.session_seconds)
        self._began = time.monotonic()
        self._say = lambda text: say(f"{time.monotonic() - self._began:6.1f} s  {text}")
        self._journal = rig.journal
        self._workload = Workload(client, rig, rounds)
        self._visitor = Visitor(rig, self._workload.to_visit)
        self._injector = injector.Injector(rig, plan, self._workload.submit_run, self._say)
        self._has_healed, self._has_drained = threading.Event(), threading.Event()
        self._report, self._evidence = Report(), None

    def run(self):
        is_whole = False
        try:
            self._report.check("the run itself", self._run)
            is_whole = not self._report.failures
        finally:
            self._has_healed.set()
            self._has_drained.set()
            if self._options.keep or not is_whole:
                self._keep(everything=not is_whole)
        return self._report

    def _run(self):
        report, farm, workload = self._report, self._farm, self._workload
        self._client.pools.ApplyFarm(ApplyFarmRequest(text=FARM_FILE))
        self._say(f"the faults are planned to take {self._planned_seconds:.0f} s")
        _in_background(self._keep_time)
        auditing = _in_background(self._audit)
        submitting = _in_background(workload.submit)
        jobs = (workload.follow, self._visitor.run, *[workload.cancel] * _CANCELLERS)
        clients = list(map(_in_background, jobs))
        wait(list(map(_in_background, self._injector.jobs())))
        self._has_healed.set()
        self._journal.note("healed")
        healed = time.monotonic()
        self._say("healed; draining")
        self._injector.revive(farm.roles)
        report.violations["faults"] = self._injector.violations
        report.check("drain", _drain, self._client, submitting)
        self._has_drained.set()
        report.figures |= {
            "faults": self._injector.injected.total(),
            "faults by kind": dict(self._injector.injected),
            "seconds of faults": round(healed - self._began),
            "seconds to drain": round(time.monotonic() - healed),
        }
        for job in [] if report.violations["drain"] else [submitting, *clients]:
            report.check("clients", job.result, PATIENCE_SECONDS)
        report.check("clients", lambda: self._visitor.violations)
        report.check("check under faults", auditing.result, PATIENCE_SECONDS)
        self._examine()
        self._say("done")

    def _examine(self):
        report, farm = self._report, self._farm
        # A bot that is told to leave first delivers the results that nothing waits for any more.
        report.check("SIGTERM", _stop_all, farm, "bot")
        self._say("checking the tables, and exporting the recording")
        report.check("slotwise check", _complaints, farm, "check")
        if self._options.recording:
            report.check("replay --verify", _complaints, farm, "record", "--output", "run.rec")
            replaying = _in_background(lambda: _complaints(farm, "replay", "run.rec", "--verify"))
        report.check("the run itself", self._check_promises)
        if self._options.recording:
            report.check("the run itself", self._count_leases_ahead)
            self._say("waiting for the replay")
            report.check("replay --verify", replaying.result)
        ((report.figures["leaders' terms"],),) = farm.sql("SELECT epoch FROM leader")
        report.check("SIGTERM", _stop_all, farm, "worker", "backend", "api")
        report.check("logs", logged_errors, farm)
        if self._options.fault_count >= _LONG_RUN_FAULTS and self._options.recording:
            missed = (name for name in _MUST_HAPPEN if not report.figures.get(name))
            report.violations["coverage"] = [f"{name}: 0" for name in missed]

    def _count_leases_ahead(self):
        self._report.figures |= leases_ahead.count_in(self._farm.folder / "run.rec")

    def _check_promises(self):
        self._say("reading the journal, the tasks, their output and their files")
        runs, notes = self._journal.read()
        evidence = self._evidence = gather(
            self._farm.client(),
            self._workload,
            runs,
            bot_outages=dict(self._injector.bot_outages),
            relays=self._visitor.relays,
            slots=_SLOTS,
            notes=notes,
            stranded=self._rig.stranded,
        )
        self._say("checking the promises")
        for name, promise in promises.PROMISES.items():
            self._report.check(name, promise, evidence)
        self._report.figures |= figures_of(evidence, self._rig.left_on_disk)
        self._report.figures["suspensions confirmed"] = self._visitor.suspensions
        self._report.figures["faults that met leases ahead"] = len(self._rig.met_leases_ahead)
        if self._options.minio:
            query = (
                "SELECT count(object) FROM output UNION ALL SELECT count(object) FROM file_chunk"
            )
            counts = (count for (count,) in self._farm.sql(query))
            self._report.figures["objects"] = dict(
                zip(("of output", "of files"), counts, strict=True)
            )

    def _keep_time(self):
        """Writes the time in the journal, and now and then says how far the run has come."""
        said = time.monotonic()
        while not self._has_drained.wait(_CLOCK_SECONDS):
            self._journal.note_time()
            if time.monotonic() - said > _PROGRESS_SECONDS:
                said = time.monotonic()
                _in_background(self._say_progress)
        self._journal.note_time()

    def _say_progress(self):
        unfinished = self._rig.count_unfinished()
        self._say(
            f"PROGRESS: {self._injector.injected.total()} faults, "
            f"{self._workload.task_count:,} tasks submitted, "
            f"{'an unknown number' if unfinished is None else f'{unfinished:,}'} unfinished, "
            f"{sum(1 for _ in logged_errors(self._farm))} errors logged"
        )

    def _audit(self):
        """The invariants hold at every moment, and a farm can repair some damage before the end."""
        count, found, rest_seconds = 0, [], 0
        while not self._has_healed.wait(rest_seconds):
            began = time.monotonic()
            invariants = self._check_once()
            for invariant in invariants:
                for text in (f"{invariant.name}: {one}" for one in invariant.violations):
                    # The store may be down just now.
                    if text not in found and "it can't be checked" not in text:
                        found.append(text)
                        self._say(f"BROKEN: {text}")
            count += bool(invariants)
            # A check reads every task, and should leave the machine to the farm most of the time.
            rest_seconds = min(1 + 8 * (time.monotonic() - began), _MAX_AUDIT_REST_SECONDS)
        self._report.figures["checks under faults"] = count
        return found

    def _check_once(self):
        """Gives up at a fault. Late in a long run, repeats would follow each other with no rest."""
        try:
            with Client(self._farm.server, self._farm.admin_token, retry_seconds=0) as client:
                return client.admin.CheckState(Empty()).invariants
        except SlotwiseError as error:
            if not is_transient(error):
                raise
            return []

    def _keep(self, everything):
        folder = self._options.keep or Path(tempfile.mkdtemp(prefix="slotwise-faults-kept-"))
        self._report.figures["kept in"] = str(folder)
        for path in (*self._farm.folder.glob("*.*"), *self._rig.postgres.log.parent.glob("*.log")):
            shutil.copy(path, folder)
        (folder / "report.txt").write_text(self._report.text(examples=None))
        if everything:
            (folder / "evidence.pickle").write_bytes(pickle.dumps(self._evidence))
            dump = [find_programs(None, {}) / "pg_dump", "--format=custom", "--compress=1"]
            dump += ["--file", folder / "database.dump", self._rig.postgres.url]
            subprocess.run(dump, timeout=PATIENCE_SECONDS)


def _in_background(job):
    """On a thread that nobody has to wait for, since a broken farm may never answer it."""
    future = Future()

    def run():
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _drain(client, submitting):
    """Waits until nothing is unfinished and all usage is zero. Returns what is left instead."""
    before, since = None, time.monotonic()
    while left := _leftovers(client, submitting):
        if left != before:
            before, since = left, time.monotonic()
        if time.monotonic() - since > _STUCK_SECONDS:
            break
        # Asking costs the farm more, the more is left.
        time.sleep(0.5 if sum(left.values()) < 2000 else 3)
    return [f"{name}: {amount}" for name, amount in left.items()]


def _leftovers(client, submitting):
    is_submitting = not submitting.done()
    status = client.admin.GetStatus(Empty())
    usage = client.pools.GetPoolUsage(GetPoolUsageRequest())
    amounts = {f"{state} tasks": count for state, count in status.tasks.items()}
    amounts["clients that still submit"] = int(is_submitting)
    amounts["push-queue items"] = status.push_queue_items
    amounts |= {f"{name} in use": used for name, used in usage.used.items()}
    amounts |= {f"{one.name} in use": one.used for one in (*usage.shared, *usage.limits)}
    for queue in usage.queues:
        amounts[f"reservations in {queue.name}"] = queue.pending + queue.running
        amounts[f"quota in use in {queue.name}"] = sum(queue.used.values())
    return {name: amount for name, amount in amounts.items() if amount}


def _complaints(farm, *arguments):
    done = farm.cli(*arguments, check=False, timeout=_SLOW_COMMAND_SECONDS)
    lines = (done.stdout + done.stderr).splitlines()
    found = [line for line in lines if not line.startswith("ok")]
    return found or [f"it exited with {done.returncode}"] if done.returncode else []


def _stop_all(farm, *kinds):
    for kind in kinds:
        for role in farm.all(kind):
            role.send(signal.SIGTERM)
        for role in farm.all(kind):
            try:
                if code := role.process.wait(_STUCK_SECONDS):
                    yield f"{role.name} exited with {code}"
            except subprocess.TimeoutExpired:
                yield f"{role.name} did not exit"
