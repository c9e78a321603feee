"""The options of `sbatch`, `srun` and `salloc`, most of which they share."""

import os
import re

from slotwise.common.errors import InputError, quoted
from slotwise.compat.options import Options, Syntax, last

_FLAGS = "--hold --quiet --overcommit"
_VALUED = """--job-name --partition --account --comment --wckey --time --begin --signal
    --nodes --ntasks --ntasks-per-node --ntasks-per-gpu --cpus-per-task --cpus-per-gpu --mincpus
    --mem --mem-per-cpu --mem-per-gpu --tmp --licenses --gres --gpus --gpus-per-node --gpus-per-task
    --constraint --nodelist --exclude --dependency --chdir --mail-type --mail-user --clusters
    --distribution"""
_STREAMS = "--output --error --input --open-mode --export"
_HINT_FLAGS = "--verbose --oversubscribe --spread-job --use-min-nodes"
_HINTS = """--qos --hint --cpu-bind --mem-bind --gpu-bind --cpu-freq --gpu-freq --gres-flags
    --threads-per-core --ntasks-per-core --ntasks-per-socket --cores-per-socket --sockets-per-node
    --switches --prefer --profile --acctg-freq --time-min --wait-all-nodes --mcs-label
    --accel-bind --extra-node-info"""
_SHORT = """J:job-name p:partition A:account t:time b:begin N:nodes n:ntasks c:cpus-per-task G:gpus
    L:licenses C:constraint w:nodelist x:exclude d:dependency D:chdir M:clusters m:distribution
    H:hold Q:quiet O:overcommit q:qos v:verbose s:oversubscribe B:extra-node-info"""
_SHORT_STREAMS = " o:output e:error i:input"
_OTHER_NAMES = {
    "--tasks-per-node": "--ntasks-per-node",
    "--cpu_bind": "--cpu-bind",
    "--mem_bind": "--mem-bind",
    "--workdir": "--chdir",
    "--cluster": "--clusters",
}
_REFUSED = {
    "--reservation": "there are no advance reservations; name a partition",
    "--deadline": "`slotwise submit --expire` limits the wait",
    "--container": "start the container in the job",
}


def short_names(pairs: str) -> dict[str, str]:
    """Makes aliases of words like `p:partition`."""
    return {f"-{pair[0]}": f"--{pair[2:]}" for pair in pairs.split()}


SBATCH = Syntax(
    "sbatch",
    flags=f"{_FLAGS} --parsable --wait --requeue --no-requeue".split(),
    valued=f"{_VALUED} {_STREAMS} --array --wrap --kill-on-invalid-dep".split(),
    optional=("--exclusive", "--nice", "--get-user-env"),
    ignored_flags=f"{_HINT_FLAGS} --ignore-pbs".split(),
    ignored_valued=_HINTS.split(),
    aliases=short_names(f"{_SHORT}{_SHORT_STREAMS} a:array W:wait") | _OTHER_NAMES,
    refused=_REFUSED,
)
SRUN = Syntax(
    "srun",
    flags=f"{_FLAGS} --label --unbuffered --pty --overlap --exact --whole".split(),
    valued=f"{_VALUED} {_STREAMS} --jobid --mpi --relative --wait".split(),
    optional=("--exclusive", "--nice", "--immediate", "--kill-on-bad-exit"),
    ignored_flags=_HINT_FLAGS.split(),
    ignored_valued=_HINTS.split(),
    aliases=short_names(f"{_SHORT}{_SHORT_STREAMS} l:label u:unbuffered I:immediate")
    | short_names("K:kill-on-bad-exit r:relative W:wait")
    | _OTHER_NAMES,
    refused=_REFUSED | {"--x11": "`slotwise forward` reaches a job's ports"},
)
SALLOC = Syntax(
    "salloc",
    flags=_FLAGS.split(),
    valued=_VALUED.split(),
    optional=("--exclusive", "--nice", "--immediate"),
    ignored_flags=f"{_HINT_FLAGS} --bell --no-bell".split(),
    ignored_valued=_HINTS.split(),
    aliases=short_names(f"{_SHORT} I:immediate") | _OTHER_NAMES,
    refused=_REFUSED,
)

_SET_BY_VARIABLES = """--partition --account --qos --constraint --gres --gpus --gpus-per-node
    --gpus-per-task --mem-per-cpu --mem-per-gpu --wckey --signal --clusters --reservation"""
_BY_VARIABLE = {name[2:].upper().replace("-", "_"): name for name in _SET_BY_VARIABLES.split()} | {
    "TIMELIMIT": "--time",
    "MEM_PER_NODE": "--mem",
    "JOB_NAME": "--job-name",
    "ARRAY_INX": "--array",
    "EXPORT": "--export",
    "OUTPUT": "--output",
    "ERROR": "--error",
    "OPEN_MODE": "--open-mode",
}
_FLAGS_BY_VARIABLE = {
    "EXCLUSIVE": "--exclusive",
    "REQUEUE": "--requeue",
    "NO_REQUEUE": "--no-requeue",
    "WAIT": "--wait",
}


def options_from_variables(syntax: Syntax, prefix: str) -> Options:
    """Returns the options that variables such as `SBATCH_PARTITION` give."""
    words = [
        f"{name}={value}"
        for suffix, name in _BY_VARIABLE.items()
        if (value := os.environ.get(prefix + suffix))
    ]
    words += [
        name
        for suffix, name in _FLAGS_BY_VARIABLE.items()
        if name in (*syntax.flags, *syntax.optional)
        and os.environ.get(prefix + suffix, "").lower() not in ("", "0", "no")
    ]
    return syntax.parse(words)[0]


def count(options: Options, name: str, *, least: int = 1) -> int:
    """Returns the option's whole number, or 0 if it was not given."""
    if name not in options:
        return 0
    if not re.fullmatch(r"[0-9]{1,9}", text := last(options, name)) or int(text) < least:
        raise InputError(f"{name} takes a whole number from {least}, not {quoted(text)}")
    return int(text)


def appends(open_mode: str) -> bool:
    if not ("append".startswith(open_mode.lower()) or "truncate".startswith(open_mode.lower())):
        raise InputError(f"--open-mode takes append or truncate, not {quoted(open_mode)}")
    return open_mode.lower().startswith("a")
