"""Which paths in an input folder git ignores.

The rules are read here, so they hold where git is not installed. Git is asked only for what no
ignore file tells: where the other rules are, and which files it tracks in spite of them.
"""

import os
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from pathspec import GitIgnoreSpec

GIT = ".git"
_IGNORE_FILE = ".gitignore"
_LAST_STARS = re.compile(r"(?:^|(?<=/)|(?<=^!))(\*\*?)(?=/? *$)")


class Patterns:
    """Lines in git's syntax. Raises `ValueError` for a bad one.

    Each is matched against a whole path, and says nothing of what is in a folder that it matches.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        patterns = GitIgnoreSpec.from_lines(map(_spelled_out, lines)).patterns
        self._last_first = [(one.regex, one.include) for one in patterns if one.regex][::-1]

    def verdict(self, path: str) -> bool | None:
        """Whether the path is left out, or None if no line matches. A folder ends with a slash."""
        for regex, leaves_out in self._last_first:
            if regex.fullmatch(path):
                return leaves_out
        return None


def _spelled_out(line: str) -> str:
    """Rewrites a last `*` or `**`, for which the library would match only a part of the path."""
    return _LAST_STARS.sub(lambda match: "?*" if match[1] == "*" else "**/?*", line)


@dataclass(frozen=True, slots=True)
class IgnoreRules:
    """The rules in force in one folder. Paths are absolute, and a folder's ends with a slash."""

    layers: tuple[tuple[str, Patterns], ...] = ()
    """Each file's patterns, with the folder that they start from. The first match decides."""
    tracked: frozenset[str] = frozenset()
    """The files that git tracks although a pattern matches, and the folders above them."""
    ignores_all: bool = False
    """The folder is ignored, and is entered only for what is tracked."""

    def ignores(self, path: str) -> bool:
        return path not in self.tracked and self._matches(path)

    def inside(self, folder: str) -> "IgnoreRules":
        """The rules for what is in this folder. Another repository starts afresh."""
        if os.path.lexists(folder + GIT):
            return _of_repository(folder)._with(folder, folder + _IGNORE_FILE)
        if self.tracked and self._matches(folder):
            return replace(self, ignores_all=True)
        return self._with(folder, folder + _IGNORE_FILE)

    def _matches(self, path: str) -> bool:
        if self.ignores_all:
            return True
        for folder, patterns in self.layers:
            if (verdict := patterns.verdict(path[len(folder) :])) is not None:
                return verdict
        return False

    def _with(self, folder: str, ignore_file: str) -> "IgnoreRules":
        if not os.path.isfile(ignore_file):
            return self
        text = Path(ignore_file).read_text("utf-8-sig", "surrogateescape")
        patterns = Patterns(filter(_is_valid, text.split("\n")))
        return replace(self, layers=((folder, patterns), *self.layers))


def rules_above(folder: Path) -> IgnoreRules | None:
    """The rules of the repository around a real path, or None if they ignore that folder itself."""
    rules, downwards = IgnoreRules(), [*reversed(folder.parents), folder]
    tops = [at for at, one in enumerate(downwards) if os.path.lexists(one / GIT)]
    for at in range(tops[-1], len(downwards) - 1) if tops else ():
        rules = rules.inside(os.path.join(downwards[at], ""))
        if rules._matches(os.path.join(downwards[at + 1], "")):
            return None
    return rules


def _is_valid(line: str) -> bool:
    """Git skips a line that is no pattern."""
    try:
        Patterns([line])
    except ValueError:
        return False
    return True


def _of_repository(top: str) -> IgnoreRules:
    tracked = set()
    for name in _ask_git(
        top, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard"
    ).split("\0"):
        tracked.add(top + name)
        tracked.update(f"{top}{parent}/" for parent in Path(name).parents[:-1])
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    personal = _ask_git(top, "config", "--path", "core.excludesFile") or f"{settings}/git/ignore"
    local = _ask_git(top, "rev-parse", "--git-path", "info/exclude") or f"{GIT}/info/exclude"
    rules = IgnoreRules(tracked=frozenset(tracked - {top}))
    return rules._with(top, os.path.join(top, personal))._with(top, os.path.join(top, local))


def _ask_git(top: str, *arguments: str) -> str:
    """What git prints, or nothing if it is missing or takes the folder for no repository."""
    # A repository's settings could otherwise name a program for git to run.
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    # A hook's variables would point git at another repository.
    pointers = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    env = {name: value for name, value in os.environ.items() if name not in pointers}
    env["GIT_CEILING_DIRECTORIES"] = str(Path(top).parent)
    with suppress(FileNotFoundError, subprocess.CalledProcessError):
        done = subprocess.run(
            command, cwd=top, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=True
        )
        return os.fsdecode(done.stdout).removesuffix("\n")
    return ""
