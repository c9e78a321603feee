"""Running one step: starting its tasks, passing on signals, and gathering exit codes."""

import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

from slotwise.client import Client, Output, Relay, SlotwiseError, Task
from slotwise.common.errors import naming
from slotwise.compat.options import Options, last
from slotwise.compat.slurm.hostlists import compress_counts, compress_hosts
from slotwise.compat.slurm.ids import job_number
from slotwise.compat.slurm.steps.layout import Request, Share
from slotwise.compat.slurm.steps.processes import task_command, try_to_signal_step
from slotwise.compat.slurm.steps.streams import StepOutput, feed, input_source
from slotwise.compat.slurm.syntax import appends, count
from slotwise.compat.slurm.times import parse_limit
from slotwise.terminal.console import own_terminal
from slotwise.terminal.interactive import CLIENT_CLOSED, converse
from slotwise.terminal.output import say

_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_STARTS_AT_ONCE = 16
_GRACE_SECONDS = 30
_LOST = 1


class _Exit(NamedTuple):
    task: int
    code: int


@dataclass
class Step:
    client: Client
    job: Task
    number: int
    options: Options
    request: Request
    shares: list[Share]

    def run(self, command: Sequence[str], env: Mapping[str, str]) -> int:
        """Returns the highest of the tasks' exit codes. Each task gets `env` and its own facts."""
        tasks = sorted(self._tasks(env), key=lambda task: int(task[0]["SLURM_PROCID"]))
        envs = [own for own, _, _ in tasks]
        folder = os.path.abspath(last(self.options, "--chdir"))
        has_terminal = "--pty" in self.options
        source = "none" if has_terminal else input_source(self.options)
        events: queue.SimpleQueue[_Exit | str] = queue.SimpleQueue()
        with ExitStack() as closing:
            mode = last(self.options, "--open-mode")
            output = StepOutput(self.options, closing, appends=appends(mode), tasks=len(tasks))
            copiers = list(map(output.copier, envs))

            def start(task: int) -> Relay:
                own, rank, gpus = tasks[task]
                terminal = own_terminal() if has_terminal and not task else None
                line = task_command(command, own, folder, gpus)
                # Only a relay with no input can outlast a restart of the API.
                relay = self.client.exec(
                    self.job.id,
                    line,
                    rank=rank,
                    env=own,
                    terminal=terminal,
                    resumable=source == "none" and not terminal,
                )
                return closing.enter_context(relay)

            closing.enter_context(_signals_sent_to(events.put))
            with ThreadPoolExecutor(_STARTS_AT_ONCE) as threads:
                relays = list(threads.map(start, range(len(tasks))))
            plain = slice(int(has_terminal), None)
            feed(relays[plain], envs[plain], source)
            for task in range(len(tasks))[plain]:
                arguments = (task, relays[task], copiers[task], events.put)
                threading.Thread(target=_follow, args=arguments, daemon=True).start()
            if has_terminal:
                ended = threading.Event()
                closing.callback(ended.set)
                threading.Thread(target=self._keep_limit, args=(ended,), daemon=True).start()
                code = converse(relays[0], passes_stdin=True, tty=True)
                return _LOST if code is None else code
            return self._wait(events, envs)

    def _limit_seconds(self) -> int | None:
        with naming("--time"):
            return parse_limit(last(self.options, "--time") or "0")

    def _keep_limit(self, ended: threading.Event) -> None:
        """Stops a step with a terminal, which keeps the main thread busy, when its time is up."""
        seconds, name = self._limit_seconds(), "TERM"
        with suppress(*CLIENT_CLOSED):
            while seconds and not ended.wait(seconds):
                self._say_out_of_time()
                self._signal(name)
                seconds, name = _GRACE_SECONDS, "KILL"

    def _say_out_of_time(self) -> None:
        say(f"srun: error: step {job_number(self.job.id)}.{self.number} is out of time")

    def _wait(self, events: "queue.SimpleQueue[_Exit | str]", envs: list[dict[str, str]]) -> int:
        options = self.options
        stops_on_failure = "--kill-on-bad-exit" in options and (
            last(options, "--kill-on-bad-exit") != "0"
        )
        patience_seconds = count(options, "--wait", least=0)
        limit_seconds = self._limit_seconds()
        deadline, next_signal = limit_seconds and time.monotonic() + limit_seconds, "TERM"
        codes: list[int] = []
        while len(codes) < len(envs):
            try:
                event = events.get(
                    timeout=max(0, deadline - time.monotonic()) if deadline else None
                )
            except queue.Empty:
                self._say_out_of_time()
                event, next_signal = next_signal, "KILL"
                deadline = time.monotonic() + _GRACE_SECONDS
            if isinstance(event, str):
                self._signal(event)
                continue
            codes.append(event.code)
            if event.code:
                node = envs[event.task]["SLURMD_NODENAME"]
                say(f"srun: error: {node}: task {event.task}: Exited with exit code {event.code}")
            if event.code and stops_on_failure:
                stops_on_failure = False
                self._signal("TERM")
                deadline, next_signal = time.monotonic() + _GRACE_SECONDS, "KILL"
            elif patience_seconds and len(codes) == 1:
                soon = time.monotonic() + patience_seconds
                deadline = min(deadline or soon, soon)
        return max(codes)

    def _signal(self, name: str) -> None:
        ranks = [share.node.rank for share in self.shares]
        try_to_signal_step(self.client, self.job.id, ranks, name, self.number)

    def _tasks(self, env: Mapping[str, str]) -> Iterator[tuple[dict[str, str], int, Sequence[int]]]:
        """Each task's variables, the rank of its host, and the positions of its GPUs there."""
        request, shares = self.request, self.shares
        by_node = compress_counts([len(share.tasks) for share in shares])
        of_step: dict[str, object] = {
            "OMP_NUM_THREADS": request.cpus_per_task,
            **env,
            "SLURM_JOB_ID": job_number(self.job.id),
            "SLURM_JOB_NAME": self.job.name,
            "SLURM_JOB_USER": self.job.user,
            "SLURM_STEP_NODELIST": compress_hosts(share.node.name for share in shares),
            **dict.fromkeys(("SLURM_STEP_ID", "SLURM_STEPID"), self.number),
            **dict.fromkeys(
                ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_STEP_NUM_TASKS"), request.tasks
            ),
            **dict.fromkeys(("SLURM_NNODES", "SLURM_STEP_NUM_NODES"), len(shares)),
            **dict.fromkeys(("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE"), by_node),
        }
        if "--cpus-per-task" in self.options:
            of_step["SLURM_CPUS_PER_TASK"] = request.cpus_per_task
        for position, (node, tasks) in enumerate(shares):
            of_node = of_step | {
                "SLURM_NODEID": position,
                "SLURMD_NODENAME": node.name,
                "SLURM_GTIDS": ",".join(map(str, tasks)),
            }
            each = request.gpus.per_task
            for local, task in enumerate(tasks):
                own = of_node | {"SLURM_PROCID": task, "SLURM_LOCALID": local}
                gpus = node.gpus[local * each : (local + 1) * each] if each else node.gpus
                yield {name: str(value) for name, value in own.items()}, node.rank, gpus


def _follow(
    task: int,
    relay: Relay,
    copy: Callable[[Iterable[Output]], None],
    report: Callable[[_Exit], None],
) -> None:
    code = None
    with suppress(*CLIENT_CLOSED):
        try:
            copy(relay)
            code = relay.wait()
        except BrokenPipeError:
            code = 128 + signal.SIGPIPE
        except (SlotwiseError, OSError) as error:
            say(f"srun: error: task {task}: {error}")
    report(_Exit(task, _LOST if code is None else code))


@contextmanager
def _signals_sent_to(receive: Callable[[str], None]) -> Iterator[None]:
    """A signal that the batch script ignores is one that the tasks get directly."""
    previous = {
        number: signal.signal(number, lambda got, _: receive(signal.Signals(got).name[3:]))
        for number in _PASSED_ON
        if signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
