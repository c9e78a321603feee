"""sbatch: submitting a script."""

import itertools
import os
import re
from collections.abc import Sequence

from slotwise.client import Client, Task, TaskSpec, succeeded
from slotwise.client.submitting import new_request_id
from slotwise.common.arrays import parse_array
from slotwise.common.errors import InputError, naming, quoted
from slotwise.compat import scripts
from slotwise.compat.options import Options, last, last_given, overridden
from slotwise.compat.slurm.filenames import batch_template
from slotwise.compat.slurm.submission import describe_job, store_job, tag
from slotwise.compat.slurm.syntax import SBATCH, appends, options_from_variables
from slotwise.compat.slurm.variables import exports_all
from slotwise.terminal.attached import exit_code
from slotwise.terminal.connect import connect

_REQUEUES_AFTER_A_LOST_NODE = 5
_SIGNALLED = 128
# The submitter's variables are set again after the profile, which would replace PATH, say.
_LOGIN_THAT_ONLY_ADDS = (
    """exec /bin/bash -l -c '. /dev/fd/9 2>/dev/null; exec "$@" 9<&-' bash "$@" 9< <(export -p)"""
)


def sbatch(words: Sequence[str]) -> int:
    """Submit a script with #SBATCH lines, as Slurm does. docs/slurm.md has the options."""
    typed, arguments = SBATCH.parse(words)
    remarks: list[str] = []
    script, name = _read_script(typed, arguments)
    embedded = (
        {}
        if "--wrap" in typed
        else scripts.embedded_options(script, "#SBATCH", SBATCH, remarks, only_at_top=True)
    )
    options = overridden(overridden(embedded, options_from_variables(SBATCH, "SBATCH_")), typed)
    remarks += SBATCH.ignored(options)
    if "--ignore-pbs" not in options and "--wrap" not in typed:
        _check_foreign_lines(script, remarks, has_own=bool(embedded))
    if last(options, "--kill-on-invalid-dep").lower() == "no":
        raise InputError(
            "--kill-on-invalid-dep=no is not supported; such a job is always cancelled"
        )
    requeues = last_given(options, "--requeue", "--no-requeue") != "--no-requeue"
    spec = TaskSpec(
        [*_before_script(options), *scripts.script_command(script, arguments[1:])],
        script=script,
        name=name,
        tags=[tag("command", os.path.abspath(path)) for path in arguments[:1]],
        array=_array(options),
        retries=_REQUEUES_AFTER_A_LOST_NODE if requeues else 0,
        retry_on="lost" if requeues else (),
        no_rerun=not requeues,
    )
    with connect(start_local_farm=True) as client:
        task = describe_job(client, spec, options, remarks)
        _add_files(task, options)
        stored = store_job(client, task, new_request_id(), remarks)
        if "--parsable" in options:
            print(stored.id, flush=True)
        elif "--quiet" not in options:
            print(f"Submitted batch job {stored.id}", flush=True)
        SBATCH.remark([] if "--quiet" in options else remarks)
        return _wait(client, stored) if "--wait" in options else 0


def _read_script(typed: Options, arguments: list[str]) -> tuple[str, str]:
    """Returns the script, and the job's name if no option gives one."""
    if "--wrap" in typed:
        if arguments:
            raise InputError("Script arguments not permitted with --wrap option.")
        return f"#!/bin/sh\n{typed['--wrap'][-1]}\n", "wrap"
    script = scripts.read_script(arguments[0] if arguments else "-")
    if not script.strip():
        raise InputError("Batch script is empty!")
    if not script.lstrip().startswith("#!"):
        raise InputError("This does not look like a batch script. It must start with #!/bin/sh")
    return script, os.path.basename(arguments[0]) if arguments else "sbatch"


def _check_foreign_lines(script: str, remarks: list[str], *, has_own: bool) -> None:
    """Slurm would read these lines too. With no #SBATCH line, they are all that a job asks for."""
    top = itertools.takewhile(lambda line: not scripts.has_command(line), script.split("\n"))
    if found := re.search(r"^#(PBS|BSUB)\b", "\n".join(top), re.MULTILINE):
        if not has_own:
            raise InputError(f"{found[0]} lines are not supported; use #SBATCH, or --ignore-pbs")
        remarks.append(f"{found[0]} lines are taken as comments")


def _before_script(options: Options) -> list[str]:
    logs_in = "--get-user-env" in options
    if not exports_all(last(options, "--export")):
        return scripts.fresh_start("srun", "/bin/bash" if logs_in else "")
    return ["/bin/bash", "-c", _LOGIN_THAT_ONLY_ADDS, "bash"] if logs_in else []


def _array(options: Options) -> str:
    if "--array" not in options:
        return ""
    with naming("--array"):
        # Slurm takes brackets around the indexes, and %0 for no throttle.
        text = last(options, "--array").replace("[", "").replace("]", "").removesuffix("%0")
        return str(parse_array(text))


def _add_files(task: Task, options: Options) -> None:
    def path(name: str, default: str = "") -> str:
        pattern = last(options, name) or default
        if pattern.endswith("/"):
            raise InputError(f"{name}: {quoted(pattern)} is a folder")
        is_none = pattern.lower() == "none"
        return os.devnull if is_none else batch_template(pattern, is_array=bool(task.array))

    task.stdin_file = path("--input")
    task.stdout_file.path = path("--output", "slurm-%A_%a.out" if task.array else "slurm-%j.out")
    task.stderr_file.path = path("--error") or task.stdout_file.path
    task.stdout_file.append = task.stderr_file.append = appends(last(options, "--open-mode"))
    task.make_folders = True


def _wait(client: Client, stored: Task) -> int:
    if succeeded(ended := client.wait(stored.id)):
        return 0
    code = exit_code(client, ended) or 1
    return code if code <= _SIGNALLED or code == 255 else 1
