"""What the supervisor is asked to run, and its record of what runs."""

import hashlib
import json
from dataclasses import asdict, dataclass, field

import psutil

from slotwise.common.home import Home, read_json, write_json


@dataclass(frozen=True, slots=True)
class Program:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(asdict(self), sort_keys=True).encode()).hexdigest()


Plan = dict[str, Program]
"""The program that each role runs."""


@dataclass(slots=True)
class StartedProcess:
    pid: int
    seconds_after_boot: float
    """Tells the process from a later one with its id, even if the clock was set in between."""
    digest: str
    quick_exits: int
    """How many in a row before this one died soon after they started."""

    def process(self) -> psutil.Process | None:
        """The process, or None once it has ended."""
        try:
            found = psutil.Process(self.pid)
            same = abs(seconds_after_boot(found) - self.seconds_after_boot) < 0.005
            return found if same and found.status() != psutil.STATUS_ZOMBIE else None
        except psutil.NoSuchProcess:
            return None


def seconds_after_boot(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()


def read_plan(home: Home) -> Plan:
    return {role: Program(**fields) for role, fields in (read_json(home.plan) or {}).items()}


def write_plan(home: Home, plan: Plan) -> None:
    write_json(home.plan, {role: asdict(program) for role, program in plan.items()})


def read_started(home: Home) -> dict[str, StartedProcess]:
    return {
        role: StartedProcess(**fields) for role, fields in (read_json(home.processes) or {}).items()
    }


def write_started(home: Home, started: dict[str, StartedProcess]) -> None:
    write_json(home.processes, {role: asdict(record) for role, record in started.items()})


def live_pids(home: Home) -> dict[str, int]:
    return {role: one.pid for role, one in read_started(home).items() if one.process()}


def is_running(home: Home) -> bool:
    """Whether any of the farm runs, even if it is still starting or has lost its supervisor."""
    return home.is_supervised() or bool(live_pids(home))
