"""Keeps the plan's programs running: `python -m slotwise.local.supervisor HOME LOCK_DESCRIPTOR`.

The programs outlive a supervisor that is killed, and the next one adopts them.

SIGHUP says that there is a new plan. SIGUSR1 has the bot finish its tasks and leave, and SIGUSR2
has it interrupt them. After either, no bot is started until the next SIGHUP.
"""

import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil

from slotwise.common.backoff import doubling_delay
from slotwise.common.home import Home
from slotwise.local.config import inherited_environment
from slotwise.local.processes import (
    Plan,
    Program,
    StartedProcess,
    read_plan,
    read_started,
    seconds_after_boot,
    write_started,
)

MAX_LOG_BYTES = 32 * 1024 * 1024

_POLL_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.5
_QUICK_EXIT_SECONDS = 20
_MAX_RESTART_DELAY_SECONDS = 5

# The roles that stop together, their signal, and the seconds they get before they are killed.
# The bot goes first, because it needs the rest to hand its tasks back.
_STOP_ORDER = (
    (("bot",), signal.SIGINT, 300),
    (("worker", "backend", "api"), signal.SIGTERM, 20),
    (("postgres",), signal.SIGINT, 120),
)
_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGQUIT}
_WAKING_SIGNALS = {signal.SIGCHLD, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, *_STOP_SIGNALS}


class Supervisor:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._started = read_started(home)
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._restart_times: dict[str, float] = {}
        self._plan = read_plan(home)
        self._wants_bot = True
        self._draining_bot: StartedProcess | None = None

    def run(self) -> None:
        """Returns when told to stop, or when the plan is gone, with everything stopped."""
        wakeups, alarm = os.pipe()
        os.set_blocking(alarm, False)
        signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
        for number in _WAKING_SIGNALS:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        while self._home.plan.exists():
            self._follow(read_plan(self._home))
            self._trim_logs()
            seconds = _POLL_SECONDS if self._restart_times else _IDLE_POLL_SECONDS
            if _STOP_SIGNALS & (received := _signals_within(wakeups, seconds)):
                break
            self._steer_bot(received)
        self.stop_all()

    def stop_all(self) -> None:
        self._home.farm.unlink(missing_ok=True)
        self._plan = {role: one for role, one in self._plan.items() if role in self._started}
        self._stop(list(self._started))
        self._home.plan.unlink(missing_ok=True)
        self._home.processes.unlink(missing_ok=True)

    def _steer_bot(self, received: set[int]) -> None:
        if signal.SIGHUP in received:
            self._wants_bot = True
        if received & {signal.SIGUSR1, signal.SIGUSR2}:
            self._wants_bot = False
        bot = self._started.get("bot")
        # To a bot, a second SIGTERM is an interruption.
        if signal.SIGUSR1 in received and bot and bot is not self._draining_bot:
            self._draining_bot = bot
            self._signal("bot", signal.SIGTERM)
        if signal.SIGUSR2 in received and bot:
            self._stop(["bot"])

    def _follow(self, plan: Plan) -> None:
        outdated = [
            role
            for role, started in self._started.items()
            if role not in plan or plan[role].digest != started.digest
        ]
        self._stop(outdated)
        self._plan = plan
        self._start_missing()

    def _start_missing(self) -> None:
        for role, program in self._plan.items():
            if self._is_alive(role) or (role == "bot" and not self._wants_bot):
                continue
            quick_exits = self._quick_exits(role)
            if time.monotonic() >= self._restart_times.get(role, 0):
                self._restart_times.pop(role, None)
                try:
                    self._start(role, program, quick_exits)
                except OSError as error:
                    _log(f"cannot start {role}: {error}")
                    self._restart_times[role] = time.monotonic() + _MAX_RESTART_DELAY_SECONDS

    def _quick_exits(self, role: str) -> int:
        """Notes that the role is dead, and puts off its restart if it keeps dying."""
        last = self._started.get(role)
        if last is None:
            return 0
        if role not in self._restart_times:
            lived_seconds = time.time() - psutil.boot_time() - last.seconds_after_boot
            last.quick_exits = last.quick_exits + 1 if lived_seconds < _QUICK_EXIT_SECONDS else 0
            delay_seconds = doubling_delay(last.quick_exits + 1, 0.05, _MAX_RESTART_DELAY_SECONDS)
            self._restart_times[role] = time.monotonic() + delay_seconds
            child = self._children.get(role)
            _log(f"{role} ({last.pid}) ended" + (f" with {child.returncode}" if child else ""))
        return last.quick_exits

    def _start(self, role: str, program: Program, quick_exits: int) -> None:
        with self._home.log(role).open("ab") as log:
            child = self._children[role] = subprocess.Popen(
                program.command,
                env=inherited_environment(self._home, role) | program.environment,
                cwd=self._home.path,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        born = seconds_after_boot(psutil.Process(child.pid))
        self._started[role] = StartedProcess(child.pid, born, program.digest, quick_exits)
        self._save()
        _log(f"started {role} ({child.pid})")

    def _is_alive(self, role: str) -> bool:
        if child := self._children.get(role):
            return child.poll() is None
        return role in self._started and self._started[role].process() is not None

    def _stop(self, roles: Collection[str]) -> None:
        for group, number, seconds in _STOP_ORDER:
            stopping = [role for role in group if role in roles]
            if not stopping:
                continue
            self._plan = {role: one for role, one in self._plan.items() if role not in stopping}
            for role in stopping:
                self._signal(role, number)
                self._signal(role, signal.SIGCONT)
            deadline = time.monotonic() + seconds
            while alive := [role for role in stopping if self._is_alive(role)]:
                for role in alive if time.monotonic() > deadline else ():
                    if not self._is_delivering(role):
                        self._signal(role, signal.SIGKILL)
                if self._home.plan.exists():
                    self._start_missing()
                time.sleep(_POLL_SECONDS)
            for role in stopping:
                del self._started[role]
                self._children.pop(role, None)
                self._restart_times.pop(role, None)
            self._save()

    def _is_delivering(self, role: str) -> bool:
        """Whether the bot is delivering results. It leaves by itself once its uploads stall."""
        return role == "bot" and any(any(box.glob("*")) for box in self._home.outboxes())

    def _signal(self, role: str, number: int) -> None:
        if process := self._started[role].process():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def _save(self) -> None:
        # A full disk is no reason to stop supervising.
        with suppress(OSError):
            write_started(self._home, self._started)

    def _trim_logs(self) -> None:
        for role in (*self._plan, "supervisor"):
            log = self._home.log(role)
            with suppress(OSError):
                if log.stat().st_size > MAX_LOG_BYTES:
                    shutil.copyfile(log, f"{log}.1")
                    os.truncate(log, 0)


def _signals_within(wakeups: int, seconds: float) -> set[int]:
    return set(os.read(wakeups, 1024)) if select.select([wakeups], [], [], seconds)[0] else set()


def _log(message: str) -> None:
    with suppress(OSError):
        os.write(sys.stderr.fileno(), f"{datetime.now(UTC):%FT%TZ} {message}\n".encode())


def _main(home: Home, lock: int) -> None:
    # Held back until there are handlers, since the parent tells the process id at once.
    signal.pthread_sigmask(signal.SIG_BLOCK, _WAKING_SIGNALS)
    if pid := os.fork():
        os.write(lock, str(pid).encode())
    else:
        Supervisor(home).run()


if __name__ == "__main__":
    _main(Home(Path(sys.argv[1])), int(sys.argv[2]))
