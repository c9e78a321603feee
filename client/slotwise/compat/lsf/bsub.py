"""bsub: LSF's options, turned into a task."""

import dataclasses
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial

from slotwise.client import Client, SlotwiseError, Task, TaskSpec, succeeded
from slotwise.client.specs import to_message
from slotwise.client.submitting import new_request_id
from slotwise.common.arrays import parse_array
from slotwise.common.errors import FieldError, InputError, naming, quoted
from slotwise.compat.lsf import scripts
from slotwise.compat.lsf.conditions import dependencies, parse_conditions
from slotwise.compat.lsf.environment import (
    add_lsf_variables,
    job_environment,
    point_out_unset_variables,
)
from slotwise.compat.lsf.jobs import HOST_TAG, PROJECT_TAG
from slotwise.compat.lsf.options import Options, Syntax, last
from slotwise.terminal.attached import cancelled_if_interrupted, exit_code, say_where_it_ran
from slotwise.terminal.connect import connect
from slotwise.terminal.describe import outcome, shortened
from slotwise.terminal.notices import say_notices
from slotwise.terminal.output import say
from slotwise.terminal.textfiles import read_text
from slotwise.v1.task_pb2 import StreamFile

SYNTAX = Syntax(
    "bsub",
    flags=("-K", "-x", "-H", "-rn"),
    valued=(
        *("-J", "-q", "-n", "-R", "-W", "-M", "-P", "-m", "-w"),
        *("-o", "-e", "-oo", "-eo", "-cwd", "-env", "-gpu"),
    ),
    lookalikes=(
        *("-Jd", "-We", "-wa", "-wt", "-mig", "-outdir", "-ext", "-extsched", "-eptl"),
        *("-network", "-nnodes", "-notify"),
    ),
    hints=dict.fromkeys(("-I", "-Ip", "-Is"), "`slotwise run` shows a command's output live")
    | dict.fromkeys(("-B", "-N", "-u"), "no mail is sent, so remove it"),
)

_OPTIONS_BY_FIELD = {
    "queue": "-q",
    "slots": "-n",
    "max_slots": "-n",
    "request": "the resource request",
    "time_limit": "-W",
    "mem_limit": "-M",
    "after": "-w",
    "name": "-J",
    "array": "-J",
}
_NEVER_RAN = 126
_MAX_NAME_LENGTH = 200
# Names are public, so a script's is not taken from its text.
_SCRIPT_NAME = "script"
# Each task has its GPUs to itself, which is all that these ask for.
_GPU_SETTINGS_MET = frozenset(
    {"mode=shared", "mode=exclusive_process", "j_exclusive=yes", "j_exclusive=no", "mps=no"}
)


def bsub(words: Sequence[str]) -> int:
    """Submit a command, or a script with #BSUB lines on standard input, as LSF does.

    The options are -J -q -n -R -W -M -P -m -w -o -e -oo -eo -cwd -env -gpu -K -x -H and -rn.
    """
    task, options = read_job(words)
    conditions = parse_conditions(last(options, "-w"))
    with connect(start_local_farm=True) as client:
        task.env.update(job_environment(last(options, "-env") or "all", client.connection.token))
        task.after.extend(dependencies(client, conditions))
        store = partial(_submit, client, task, new_request_id())
        if "-K" in options:
            return _submit_and_wait(client, store)
        store()
        return 0


def read_job(words: Sequence[str]) -> tuple[Task, Options]:
    """The task, less what needs a connection, and the options that it came from."""
    options, command = SYNTAX.parse(words)
    if command:
        script = scripts.shell_line(command)
        spec = TaskSpec(["/bin/sh", "-c", script], name=shortened(script, _MAX_NAME_LENGTH))
    else:
        if sys.stdin.isatty():
            say("Type the job's commands, and end with Ctrl-D.")
        script = read_text("-", scripts.MAX_SCRIPT_BYTES)
        options = _overridden(scripts.embedded_options(script, SYNTAX), options)
        runner, env = scripts.script_command(script)
        spec = TaskSpec(runner, env=env, name=_SCRIPT_NAME)
    if not scripts.has_command(script):
        raise InputError("No command is specified. Job not submitted.")
    try:
        task = to_message(_with_options(spec, options))
    except FieldError as error:
        raise InputError(f"{_OPTIONS_BY_FIELD[str(error.path[0])]}: {error}") from None
    point_out_unset_variables(script)
    add_lsf_variables(task)
    # As in LSF, a directory that is named after the job is made for it.
    task.make_cwd = "%J" in task.cwd or "%I" in task.cwd
    _add_stream_files(task, options)
    return task, options


def _overridden(embedded: Options, typed: Options) -> Options:
    twins = {"-o": "-oo", "-oo": "-o", "-e": "-eo", "-eo": "-e"}
    return {name: one for name, one in embedded.items() if twins.get(name) not in typed} | typed


def _with_options(spec: TaskSpec, options: Options) -> TaskSpec:
    name, array = _name_and_array(last(options, "-J"))
    queue = last(options, "-q") or "".join(os.environ.get("LSB_DEFAULTQUEUE", "").split()[:1])
    if len(queue.split()) > 1:
        raise InputError(f"-q takes one queue, not the list {quoted(queue)}")
    project = last(options, "-P")
    unit = os.environ.get("LSF_UNIT_FOR_LIMITS", "").strip()
    requests = [_in_unit(request, unit) for request in options.get("-R", [])]
    if "-gpu" in options:
        requests.append(_gpu_request(last(options, "-gpu")))
    if "-m" in options:
        requests.append(_host_request(last(options, "-m")))
    return dataclasses.replace(
        spec,
        name=name or spec.name,
        array=array,
        queue=queue,
        tags=[HOST_TAG + os.uname().nodename, *([PROJECT_TAG + project] if project else [])],
        slots=last(options, "-n") if "-n" in options else None,
        request=requests,
        time_limit=_run_limit_seconds(last(options, "-W")) if "-W" in options else None,
        mem_limit=_memory_limit(last(options, "-M"), unit) if "-M" in options else None,
        cwd=last(options, "-cwd"),
        # `-env` alone chooses the job's variables.
        export="none",
        exclusive="-x" in options,
        hold="-H" in options,
        no_rerun="-rn" in options,
        # An LSF job stays pending until a host turns up.
        wait_for_capacity=True,
    )


def _name_and_array(text: str) -> tuple[str, str]:
    if "[" not in text:
        return text, ""
    with naming("-J"):
        match = re.fullmatch(r"([^\[]*)\[([^\]%]*)\]\s*(%.*)?", text)
        if not match:
            raise InputError(f"{quoted(text)} is not an array; write it like name[1-100]%10")
        return match[1].strip(), str(parse_array(match[2] + (match[3] or "")))


def _run_limit_seconds(text: str) -> int:
    match = re.fullmatch(r"(?:([0-9]{1,6}):)?([0-9]{1,9})", text)
    if not match:
        raise InputError(f"-W takes minutes, or hours:minutes, not {quoted(text)}")
    return int(match[1] or 0) * 3600 + int(match[2]) * 60


def _memory_limit(text: str, unit: str) -> str:
    size = text.removesuffix("!").strip()
    return size + unit if size[-1:].isdigit() else size


def _in_unit(request: str, unit: str) -> str:
    """A site's LSF_UNIT_FOR_LIMITS also applies to the bare amounts of memory in a request."""
    amount = r"\b(?:mem|swp|maxmem|maxswp)\s*[<>=!]=?\s*[0-9.]++(?!\s*[A-Za-z]+\b(?!\s*\[))"
    return re.sub(amount, lambda match: match[0] + unit, request)


def _gpu_request(text: str) -> str:
    count = "1/host"
    for setting in text.lower().replace(" ", "").split(":") if text != "-" else []:
        if number := re.fullmatch(r"num=([0-9]+)(/task|/host)?", setting):
            count = number[1] + (number[2] or "/host")
        elif setting not in _GPU_SETTINGS_MET:
            raise InputError(f"-gpu does not support {quoted(setting)}; it takes num=N")
    return f"rusage[gpu={count}]"


def _host_request(text: str) -> str:
    hosts = text.split()
    if not hosts or not all(re.fullmatch(r"[\w.-]+", host) for host in hosts):
        raise InputError(f"-m takes plain host names, not {quoted(text)}")
    either = " || ".join(f"hname=='{host}'" for host in hosts)
    return f"select[{either}]"


def _add_stream_files(task: Task, options: Options) -> None:
    stdout = _stream_file(task, options, "-o", "-oo", "out")
    stderr = _stream_file(task, options, "-e", "-eo", "err") or stdout
    if stdout:
        task.stdout_file.CopyFrom(stdout)
    if stderr:
        task.stderr_file.CopyFrom(stderr)


def _stream_file(
    task: Task, options: Options, appending: str, replacing: str, extension: str
) -> StreamFile | None:
    if appending in options and replacing in options:
        raise InputError(f"give {appending} or {replacing}, not both")
    path = last(options, appending) or last(options, replacing)
    if not path:
        return None
    if path.endswith("/") or os.path.isdir(os.path.join(task.cwd, path)):
        path = os.path.join(path, f"%J.%I.{extension}" if task.array else f"%J.{extension}")
    return StreamFile(path=path, append=appending in options)


def _submit(client: Client, task: Task, request_id: str) -> list[Task]:
    try:
        task = client.enqueue(task, request_id=request_id)
    except SlotwiseError as error:
        if option := _OPTIONS_BY_FIELD.get((error.field or "").rpartition(".")[2]):
            raise InputError(f"{option}: {error.cause}") from None
        raise
    print(f"Job <{task.id}> is submitted to queue <{task.queue}>.", flush=True)
    for note in task.notes:
        say(note)
    return [task]


def _submit_and_wait(client: Client, store: Callable[[], list[Task]]) -> int:
    with cancelled_if_interrupted(client, store) as (stored,):
        say("<<Waiting for dispatch ...>>")
        ended = client.wait(stored.id)
    say("<<Job is finished>>")
    say_notices(client, [ended])
    say_where_it_ran(ended)
    if succeeded(ended):
        return 0
    if ended.state != Task.FAILED or ended.message:
        say(outcome(ended))
    last_exit_code = ended.attempts[-1].exit_code if ended.attempts else 0
    return exit_code(client, ended) or last_exit_code or _NEVER_RAN
