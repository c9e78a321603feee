"""Running the docs' commands, and other people's programs."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.farm import clean_environment

REPOSITORY = Path(__file__).parents[2]


def missing(program):
    """Skips the test for want of a program. In CI, which installs them all, it fails instead."""
    stop = pytest.fail if os.environ.get("SLOTWISE_TEST_REQUIRE_PROGRAMS") else pytest.skip
    stop(f"needs {program}; .ci/run installs it")


def find_tool(name):
    """A program from `make tools` or the system."""
    found = shutil.which(name, path=REPOSITORY / ".tools/bin") or shutil.which(name)
    return found or missing(name)


def shell_blocks(page, heading=None):
    """The page's `sh` blocks, or only those right under one heading."""
    blocks, current = [], None
    text = (REPOSITORY / page).read_text()
    for match in re.finditer(r"^```(\w*)\n(.*?)^```$|^#+ ([^\n]*)", text, re.MULTILINE | re.DOTALL):
        language, code, title = match.groups()
        current = title or current
        if language == "sh" and heading in (None, current):
            blocks.append(code)
    assert blocks, f"{page} has no commands under {heading}"
    return blocks


def user_environment(**more):
    """That of somebody who has `slotwise` on PATH, and no browser."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    no_browser = dict.fromkeys(("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"), "")
    settings = {name: str(value) for name, value in more.items()}
    return clean_environment() | no_browser | {"PATH": path} | settings


def run_script(script, *, cwd, env, prefix=(), timeout=150):
    """Runs it in bash, where every command must succeed, and returns its stdout."""
    done = subprocess.run(
        [*prefix, "bash", "-exo", "pipefail", "-c", script],
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"{done.stdout}\n{done.stderr}"
    return done.stdout
