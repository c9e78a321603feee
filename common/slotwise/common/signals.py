"""Signals' names. They travel by name, since their numbers differ between systems."""

from slotwise.common.errors import InputError, quoted

_CLASSIC = """HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT CHLD CONT
    STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS""".split()  # noqa: SIM905
_REAL_TIME = ["RTMIN", *(f"RTMIN+{offset}" for offset in range(1, 31))]
_NAMES = {
    **{name: name for name in (*_CLASSIC, *_REAL_TIME)},
    **{str(number): name for number, name in enumerate(_CLASSIC, 1)},
    **{str(number): name for number, name in enumerate(_REAL_TIME, 34)},
    **{f"RTMAX-{offset}": name for offset, name in enumerate(reversed(_REAL_TIME))},
    "RTMAX": _REAL_TIME[-1],
    "IOT": "ABRT",
    "CLD": "CHLD",
    "POLL": "IO",
}


def signal_name(text: str) -> str:
    """Reads `USR1`, `sigusr1` or Linux's `10`, and gives `USR1`. Raises `InputError`."""
    if name := _NAMES.get(text.strip().upper().removeprefix("SIG")):
        return name
    raise InputError(f"{quoted(text)} is not a signal; give a name such as TERM, HUP or USR1")
