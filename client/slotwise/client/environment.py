"""What a task takes along from the process that submits it."""

import os
from collections.abc import Mapping
from contextlib import suppress

from slotwise.common.launchers import OF_ONE_ATTEMPT
from slotwise.common.variables import CHOOSING, OF_A_LOGIN

_OF_THE_ACCOUNT = ("HOME", "USER", "LOGNAME")
_OF_THE_HOST = frozenset(
    {
        *("HOST", "HOSTNAME", "HOSTTYPE", "MACHTYPE", "OSTYPE", "TMPDIR", "TMP", "TEMP"),
        "CUDA_VISIBLE_DEVICES",
    }
)
_LEFT_OUT_PREFIXES = ("SLOTWISE_", "XDG_SESSION_")
_LOCAL_DISPLAYS = (":", "/", "unix:", "localhost:", "127.0.0.1:")


def choosing_variables() -> dict[str, str]:
    """Returns the variables that choose programs and language."""
    found = ((name, os.environ.get(name)) for name in CHOOSING)
    return {name: value for name, value in found if value is not None and is_utf8(value)}


def portable_variables(token: str = "") -> dict[str, str]:
    """Returns all variables but those that hold a token, or are true only of this host or login."""
    environment = os.environ
    tokens = [one for one in (token, environment.get("SLOTWISE_TOKEN", "").strip()) if one]
    left_out = {*OF_A_LOGIN, *_OF_THE_ACCOUNT, *_OF_THE_HOST}
    if environment.get("DISPLAY", "").startswith(_LOCAL_DISPLAYS):
        left_out |= {"DISPLAY", "XAUTHORITY"}
    if environment.get("OMP_NUM_THREADS") == _slots_of_this_task(environment):
        left_out.add("OMP_NUM_THREADS")
    if "SLOTWISE_HOSTFILE" in environment:
        left_out |= OF_ONE_ATTEMPT
    return {
        name: value
        for name, value in environment.items()
        if name not in left_out
        and not name.startswith(_LEFT_OUT_PREFIXES)
        and not any(one in value for one in tokens)
    }


def _slots_of_this_task(environment: Mapping[str, str]) -> str | None:
    """Inside a task, returns the number that its bot gave it as OMP_NUM_THREADS."""
    with suppress(LookupError, ValueError):
        return environment["SLOTWISE_HOST_SLOTS"].split(",")[int(environment["SLOTWISE_RANK"])]
    return None


def is_utf8(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def current_umask() -> int:
    with suppress(OSError, IndexError), open("/proc/self/status", "rb", buffering=0) as status:
        return int(status.read(256).split(b"\nUmask:")[1].split()[0], 8)
    # Elsewhere it can be read only by setting it, which other threads may notice.
    umask = os.umask(0o077)
    os.umask(umask)
    return umask
