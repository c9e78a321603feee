"""sacctmgr and sshare. Any text is an account here. Both list none, so tools check none."""

from collections.abc import Sequence

from slotwise.common.errors import InputError
from slotwise.compat.options import Syntax
from slotwise.compat.slurm.syntax import short_names

_FLAGS = ("--noheader", "--parsable", "--parsable2")
_SHORT = "n:noheader p:parsable P:parsable2"
_LISTS = ("users", "accounts", "associations", "qos", "wckeys")


def sacctmgr(words: Sequence[str]) -> int:
    """List no associations, since accounts need no registering."""
    aliases = short_names(f"{_SHORT} s:associations")
    syntax = Syntax("sacctmgr", flags=(*_FLAGS, "--associations"), aliases=aliases)
    options, arguments = syntax.parse_anywhere(words)
    verb, what, *_ = (word.lower() for word in [*arguments, "?", "?"])
    if verb not in ("list", "show") or not any(name.startswith(what) for name in _LISTS):
        raise InputError(f"sacctmgr can only list {', '.join(_LISTS)}")
    return _say_that_there_are_none(syntax, "--noheader" in options)


def sshare(words: Sequence[str]) -> int:
    """List no shares, since accounts have none."""
    syntax = Syntax(
        "sshare",
        flags=(*_FLAGS, "--Users", "--all", "--long"),
        valued=("--format", "--users", "--accounts"),
        aliases=short_names(f"{_SHORT} U:Users a:all l:long o:format u:users A:accounts"),
    )
    return _say_that_there_are_none(syntax, "--noheader" in syntax.parse_anywhere(words)[0])


def _say_that_there_are_none(syntax: Syntax, is_for_a_program: bool) -> int:
    if not is_for_a_program:
        syntax.remark(["any text is an account here; `slotwise usage` shows what each has used"])
    return 0
