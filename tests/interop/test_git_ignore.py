"""What is shipped from a repository is what git itself would not ignore."""

import os
import random
import subprocess
from pathlib import Path

from slotwise.client.inputs import Inputs
from slotwise.v1.task_pb2 import File
from tests.support.shell import find_tool

FOLDERS = ["", "a/", "b/", "a/b/", "a/b/a/"]
FILES = [folder + name for folder in FOLDERS for name in ("x", "y.o", "z.c")]
PATTERNS = "x /x *.o *.c a a/ /b b/ a/b a/* a/** **/b a/**/x * */ [xy]* b/*.c **/a/y.o".split()  # noqa: SIM905


def test_random_rules_leave_out_what_git_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path / ".git"))

    def git(*arguments):
        return subprocess.check_output([find_tool("git"), *arguments], text=True).split()

    git("init", "--quiet")
    os.makedirs(FOLDERS[-1])
    os.mkdir("b")
    for path in FILES:
        Path(path).touch()
    git("add", "y.o", "a/b/z.c")
    chance = random.Random(1)
    for _ in range(100):
        rules = {}
        for path in (".gitignore", "a/.gitignore", ".git/info/exclude"):
            lines = chance.sample(PATTERNS, chance.randint(0, 4))
            rules[path] = [chance.choice(["", "", "!"]) + line for line in lines]
            Path(path).write_text("\n".join(rules[path]))
        found = Inputs(["."], []).found
        shipped = {path for path, one in found.items() if one.kind != File.FOLDER}
        assert shipped == set(git("ls-files", "--cached", "--others", "--exclude-standard")), rules
