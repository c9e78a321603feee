"""What `bsub` makes of its options and its script, short of asking the farm."""

import dataclasses
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from slotwise.client import Task, TaskSpec
from slotwise.common.arrays import parse_array
from slotwise.common.errors import InputError, naming, quoted
from slotwise.compat import scripts
from slotwise.compat.lsf import timing
from slotwise.compat.lsf.environment import add_lsf_variables, unset_variables
from slotwise.compat.lsf.jobs import GROUP_TAG, HOST_TAG, PROJECT_TAG
from slotwise.compat.lsf.report import epilogue
from slotwise.compat.lsf.resources import memory_limit, slots_and_requests
from slotwise.compat.options import Options, Syntax, last, last_given, overridden
from slotwise.compat.submitting import task_of
from slotwise.terminal.describe import shortened
from slotwise.terminal.output import say
from slotwise.v1.task_pb2 import StreamFile

INTERACTIVE = ("-I", "-Ip", "-Is")
SYNTAX = Syntax(
    "bsub",
    flags=("-K", "-x", "-H", "-r", "-rn", "-B", "-N", "-Ne", *INTERACTIVE),
    valued=(
        *("-J", "-q", "-n", "-nnodes", "-R", "-gpu", "-m", "-w", "-sp", "-P", "-g", "-u"),
        *("-W", "-wa", "-wt", "-c", "-M", "-E", "-Ep", "-L", "-env", "-cwd", "-outdir"),
        *("-b", "-Q", "-i", "-o", "-e", "-oo", "-eo"),
    ),
    ignored_flags=("-tty",),
    ignored_valued=("-a", "-G", "-Jd", "-Lp", "-sla", "-We", "-eptl", "-ptl"),
    aliases={"-IS": "-I", "-ISp": "-Ip", "-ISs": "-Is"},
    refused=dict.fromkeys(("-C", "-D", "-F", "-S", "-v", "-p", "-T"), "use ulimit in the job")
    | dict.fromkeys(("-app", "-ar", "-alloc_flags", "-clusters", "-cn_cu", "-cn_mem", "-csm"), "")
    | dict.fromkeys(("-core_isolation", "-ext", "-extsched", "-hl", "-hostfile", "-is", "-IX"), "")
    | dict.fromkeys(("-mig", "-network", "-notify", "-pack", "-rnc", "-stage", "-ul", "-XF"), "")
    | {"-f": "`slotwise submit --input` ships files"},
)

OPTIONS_BY_FIELD = {
    "queue": "-q",
    "slots": "-n",
    "max_slots": "-n",
    "request": "the resource request",
    "time_limit": "-W",
    "cpu_limit": "-c",
    "mem_limit": "-M",
    "signal": "-wa",
    "after": "-w",
    "begin": "-b",
    "retry_on": "-Q",
    "name": "-J",
    "array": "-J",
    "priority": "-sp",
    "project": "-P",
    "notify": "-u",
}
_MAX_NAME_LENGTH = 200
# Names are public, so a script's is not taken from its text.
_SCRIPT_NAME = "script"
_BOURNE_SHELLS = ("sh", "bash", "dash", "ksh", "zsh")
_MAX_USER_PRIORITY = 100
# Linux cannot start a file whose first line has a byte order mark or a carriage return.
_SAVED_ON_WINDOWS = re.compile(r"\ufeff|.*\r\n")
_DEFAULTS_BY_VARIABLE = {"LSB_DEFAULTPROJECT": "-P", "LSB_DEFAULT_JOBGROUP": "-g"}


class Submission(NamedTuple):
    task: Task
    options: Options
    remarks: list[str]


def read_job(words: Sequence[str]) -> Submission:
    typed, command = SYNTAX.parse(words)
    remarks: list[str] = []
    spec, text, has_directives = _read_command(command, is_interactive=_is_interactive(typed))
    if not scripts.has_command(text):
        raise InputError("No command is specified. Job not submitted.")
    embedded = scripts.embedded_options(text, "#BSUB", SYNTAX, remarks) if has_directives else {}
    options = overridden(overridden(_options_from_variables(), embedded), typed)
    remarks += SYNTAX.ignored(options) + unset_variables(text)
    if command and _is_interactive(options):
        has_terminal = "-I" not in options and sys.stdin.isatty()
        spec = dataclasses.replace(spec, interactive=not has_terminal, tty=has_terminal)
    task = task_of(_with_options(spec, options, remarks), OPTIONS_BY_FIELD)
    _add_files(task, options)
    add_lsf_variables(task, is_interactive=_is_interactive(options))
    task.epilogue = epilogue(last(options, "-Ep"), with_report=_wants_report(task, options))
    return Submission(task, options, remarks)


def _options_from_variables() -> Options:
    return {
        option: [value]
        for variable, option in _DEFAULTS_BY_VARIABLE.items()
        if (value := os.environ.get(variable))
    }


def _is_interactive(options: Options) -> bool:
    return bool(last_given(options, *INTERACTIVE))


def _read_command(command: list[str], *, is_interactive: bool) -> tuple[TaskSpec, str, bool]:
    """Returns what to run, its text, and whether that may have lines of options."""
    if not command:
        if sys.stdin.isatty():
            say("Type the job's commands, and end with Ctrl-D.")
        script = scripts.read_script("-")
        spec = TaskSpec(scripts.script_command(script), script=script, name=_SCRIPT_NAME)
        return spec, script, True
    line, path = scripts.shell_line(command), command[0]
    spec = TaskSpec(["/bin/sh", "-c", line], name=shortened(line, _MAX_NAME_LENGTH))
    if not os.path.isfile(path) or ("/" not in path and shutil.which(path)):
        return spec, line, False
    if os.access(path, os.X_OK) and not _SAVED_ON_WINDOWS.match(text := scripts.leading_text(path)):
        # It runs from its own path, where it may look for its neighbours.
        folder = "" if "/" in path else shlex.quote(os.path.join(os.getcwd(), ""))
        spec = dataclasses.replace(spec, command=["/bin/sh", "-c", folder + line])
        return spec, f"{text}\n{line}", not is_interactive
    script = scripts.read_script(path)
    runner = scripts.script_command(script, command[1:])
    return dataclasses.replace(spec, command=runner, script=script), script, True


def _with_options(spec: TaskSpec, options: Options, remarks: list[str]) -> TaskSpec:
    name, array = _name_and_array(last(options, "-J"))
    slots, requests = slots_and_requests(options)
    endings = timing.rerun_endings(options)
    return dataclasses.replace(
        spec,
        command=[*_login_shell(last(options, "-L")), *spec.command],
        name=name or spec.name,
        array=array,
        project=last(options, "-P"),
        tags=_tags(options),
        priority=_priority(last(options, "-sp")) if "-sp" in options else None,
        slots=slots,
        request=requests,
        time_limit=timing.limit_seconds(options, "-W"),
        signal=timing.warning_signal(options),
        cpu_limit=timing.limit_seconds(options, "-c"),
        mem_limit=memory_limit(last(options, "-M"), remarks) if "-M" in options else None,
        prologue=last(options, "-E"),
        cwd=_path(options, "-cwd"),
        # `-env` alone chooses the job's variables.
        export="none",
        exclusive="-x" in options or ("-nnodes" in options and "-n" not in options),
        hold="-H" in options,
        begin=timing.begin_time(last(options, "-b"), datetime.now()) if "-b" in options else None,
        retry_on=endings,
        retries=timing.MOST_RERUNS if endings else 0,
        no_rerun="-rn" in options and not endings,
        # An LSF job stays pending until a host turns up.
        wait_for_capacity=True,
    )


def _login_shell(shell: str) -> list[str]:
    if shell and os.path.basename(shell) not in _BOURNE_SHELLS:
        raise InputError(f"-L takes one of {', '.join(_BOURNE_SHELLS)}, not {quoted(shell)}")
    return scripts.fresh_start("bsub", shell) if shell else []


def _name_and_array(text: str) -> tuple[str, str]:
    if "[" not in text:
        return text, ""
    with naming("-J"):
        match = re.fullmatch(r"([^\[]*)\[([^\]%]*)\]\s*(%.*)?", text)
        if not match:
            raise InputError(f"{quoted(text)} is not an array; write it like name[1-100]%10")
        return match[1].strip(), str(parse_array(match[2] + (match[3] or "")))


def _tags(options: Options) -> list[str]:
    """A job in the group /a/b is also in /a."""
    project, group = last(options, "-P"), last(options, "-g").rstrip("/")
    if group and not group.startswith("/"):
        raise InputError(f"-g takes a path such as /team/nightly, not {quoted(group)}")
    ends = [at for at, letter in enumerate(f"{group}/") if at and letter == "/"]
    groups = [GROUP_TAG + group[:end] for end in ends]
    return [HOST_TAG + os.uname().nodename, *([PROJECT_TAG + project] if project else []), *groups]


def _priority(text: str) -> int:
    """LSF's highest priority is the most urgent that a user may have by default."""
    if not (re.fullmatch(r"[0-9]{1,3}", text) and 1 <= int(text) <= _MAX_USER_PRIORITY):
        raise InputError(f"-sp takes a number from 1 to {_MAX_USER_PRIORITY}, not {quoted(text)}")
    return 2 * _MAX_USER_PRIORITY - int(text)


def _path(options: Options, name: str) -> str:
    """The option's path as a template. The bot knows %J and %I by those names."""
    project = scripts.literal(last(options, "-P") or "default")
    facts = {"%U": "%{user}", "%H": "%{host}", "%P": project}
    path = os.path.expanduser(last(options, name))
    if name not in ("-cwd", "-outdir"):
        return path
    return re.sub(r"%[UHP]", lambda match: facts[match[0]], path)


def _add_files(task: Task, options: Options) -> None:
    # As in LSF, a directory that is named after the job is made for it.
    task.make_cwd = bool(re.search(r"%[JIUHP]", last(options, "-cwd")))
    task.stdin_file = _path(options, "-i")
    stdout = _stream_file(task, options, "-o", "out")
    stderr = _stream_file(task, options, "-e", "err") or stdout
    if stdout:
        task.stdout_file.CopyFrom(stdout)
    if stderr:
        task.stderr_file.CopyFrom(stderr)
        task.make_folders = True


def _stream_file(task: Task, options: Options, appending: str, extension: str) -> StreamFile | None:
    name = last_given(options, appending, f"{appending}o")
    if not (path := _path(options, name)):
        return None
    if "-outdir" in options:
        path = os.path.join(task.submit_dir, _path(options, "-outdir"), path)
    if path.endswith("/") or os.path.isdir(os.path.join(task.cwd, path)):
        path = os.path.join(path, f"%J.%I.{extension}" if task.array else f"%J.{extension}")
    return StreamFile(path=path, append=name == appending)


def _wants_report(task: Task, options: Options) -> bool:
    """With -N, LSF mails the report and leaves it out of the file."""
    is_off = "-N" in options or os.environ.get("LSB_JOB_REPORT_MAIL", "").strip().upper() == "N"
    return task.stdout_file.path not in ("", os.devnull) and not (
        is_off or _is_interactive(options)
    )
