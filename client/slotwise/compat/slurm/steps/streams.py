"""Where the output of a step's tasks goes, and where their input comes from."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import BinaryIO

from slotwise.client import Output, Relay
from slotwise.common.relays import CHUNK_BYTES
from slotwise.compat.options import Options, last
from slotwise.compat.slurm.filenames import NO_INDEX, fill_pattern
from slotwise.terminal.interactive import CLIENT_CLOSED, is_stdin_null
from slotwise.terminal.labels import labelled


class StepOutput:
    """The streams and files of all the tasks. `srun` itself writes them."""

    def __init__(self, options: Options, closing: ExitStack, *, appends: bool, tasks: int) -> None:
        self._patterns = {
            "stdout": last(options, "--output"),
            "stderr": last(options, "--error") or last(options, "--output"),
        }
        self._is_labelled = "--label" in options
        self._label_width = len(str(tasks - 1))
        self._folder = last(options, "--chdir")
        self._appends = appends
        self._closing = closing
        self._files: dict[str, BinaryIO] = {}
        self._writing = threading.Lock()

    def copier(self, env: Mapping[str, str]) -> Callable[[Iterable[Output]], None]:
        """Opens the files of the task with these variables, and returns what fills them."""
        files = {stream: self._open(stream, env) for stream in self._patterns}
        task = int(env["SLURM_PROCID"])

        def copy(pieces: Iterable[Output]) -> None:
            if self._is_labelled:
                pieces = labelled((one._replace(rank=task) for one in pieces), self._label_width)
            for piece in pieces:
                with self._writing:
                    files[piece.stream].write(piece.data)
                    files[piece.stream].flush()

        return copy

    def _open(self, stream: str, env: Mapping[str, str]) -> BinaryIO:
        pattern = self._patterns[stream]
        if pattern.lower() in ("", "all", env["SLURM_PROCID"]):
            return sys.stdout.buffer if stream == "stdout" else sys.stderr.buffer
        is_dropped = pattern.lower() == "none" or pattern.isdigit()
        path = os.devnull if is_dropped else os.path.join(self._folder, _file_name(pattern, env))
        if path not in self._files:
            os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
            file = open(path, "ab" if self._appends else "wb")  # noqa: SIM115
            self._files[path] = self._closing.enter_context(file)
        return self._files[path]


def _file_name(pattern: str, env: Mapping[str, str]) -> str:
    job = env["SLURM_JOB_ID"]
    facts = {
        "A": env.get("SLURM_ARRAY_JOB_ID", job),
        "a": env.get("SLURM_ARRAY_TASK_ID", NO_INDEX),
        "j": job,
        "J": f"{job}.{env['SLURM_STEP_ID']}",
        "s": env["SLURM_STEP_ID"],
        "t": env["SLURM_PROCID"],
        "n": env["SLURM_NODEID"],
        "N": env["SLURMD_NODENAME"],
        "u": env["SLURM_JOB_USER"],
        "x": env["SLURM_JOB_NAME"],
    }
    return fill_pattern(pattern, lambda letter, width: facts[letter].zfill(width))


def input_source(options: Options) -> str:
    """Returns the value of `--input`, which is `none` if stdin is known to be empty."""
    return last(options, "--input") or ("none" if is_stdin_null() else "")


def feed(relays: list[Relay], envs: list[dict[str, str]], source: str) -> None:
    """Starts to send each task its input: all of stdin, unless `--input` says otherwise."""
    readers: dict[str, list[Relay]] = {}
    for relay, env in zip(relays, envs, strict=True):
        if source.lower() in ("", "all", env["SLURM_PROCID"]):
            readers.setdefault("", []).append(relay)
        elif source.lower() == "none" or source.isdigit():
            relay.end_input()
        else:
            readers.setdefault(_file_name(source, env), []).append(relay)
    for path, group in readers.items():
        descriptor = os.open(path, os.O_RDONLY) if path else 0
        threading.Thread(target=_send, args=(descriptor, group), daemon=True).start()


def _send(descriptor: int, relays: list[Relay]) -> None:
    with suppress(*CLIENT_CLOSED):
        # A stdin that is closed, or that can't be read, is empty.
        with suppress(OSError):
            while relays and (data := os.read(descriptor, CHUNK_BYTES)):
                relays = [relay for relay in relays if relay.write(data)]
        for relay in relays:
            relay.end_input()
