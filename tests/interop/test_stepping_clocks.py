"""The wall clock of PostgreSQL and of every role steps back while the farm works."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from slotwise.client import TaskSpec
from slotwise.v1.task_pb2 import Task
from tests.bot.support import numbers_in, sh, until_exists
from tests.faults.database import running_servers
from tests.support.farm import running_farm
from tests.support.shell import find_tool
from tests.support.waiting import wait_until

STEPPING_CLOCK = """
#include <sys/syscall.h>
#include <sys/time.h>
#include <errno.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now), error = errno;
    if (clock == CLOCK_REALTIME && access(SWITCH, F_OK) == 0) now->tv_sec -= 3600;
    errno = error;
    return result;
}
int gettimeofday(struct timeval *now, void *zone) {
    struct timespec exact;
    clock_gettime(CLOCK_REALTIME, &exact);
    *now = (struct timeval){exact.tv_sec, exact.tv_nsec / 1000};
    return 0;
}
"""
PRELOADING_POSTGRES = """
import sys
from pathlib import Path
from slotwise.local import postgres
library, folder, programs = sys.argv[1:]
postgres._ENVIRONMENT["LD_PRELOAD"] = library
postgres.EmbeddedPostgres(Path(folder)).become_server(Path(programs), [])
"""


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory(prefix="slotwise-clock-") as name:
        # PostgreSQL may run as another user.
        Path(name).chmod(0o755)
        yield Path(name)


def test_the_farm_works_on_after_its_clocks_step_back_an_hour(folder):
    library, switch = str(folder / "clock.so"), folder / "stepped"
    build = [find_tool("cc"), "-shared", "-fPIC", f'-DSWITCH="{switch}"', "-xc", "-", "-o", library]
    subprocess.run(build, input=STEPPING_CLOCK, text=True, check=True)
    with running_servers() as (postgres, _):
        postgres.crash()
        postgres.command[:3] = [sys.executable, "-Pc", PRELOADING_POSTGRES, library]
        postgres.start()
        settings = {"LD_PRELOAD": library, "SLOTWISE_LEADER_TIMEOUT": "2s"}
        with running_farm(postgres.url, backends=2, settings=settings) as farm:
            client = farm.client()
            script = f"echo $$ >> starts; {until_exists('go')}"
            running = client.submit(TaskSpec(sh(script), cwd=folder, slots=8, time_limit="10m"))
            wait_until(lambda: numbers_in(folder / "starts"))
            pending = client.submit(TaskSpec(["true"], expire="10m"))

            switch.touch()
            assert farm.sql("SELECT date_part('epoch', now())")[0][0] < time.time() - 3000
            farm.leader().kill()
            expiring = client.submit(TaskSpec(["true"], expire="1s"))
            assert client.wait(expiring, timeout=60).state == Task.EXPIRED
            later = client.submit(TaskSpec(["true"], expire="10m"))
            timed = client.submit(TaskSpec(["sleep", "600"], time_limit=0.2))
            (folder / "go").touch()

            ended = client.wait_all([running, pending, later, timed], timeout=60)
            assert [task.state for task in ended] == [Task.SUCCEEDED] * 3 + [Task.TIMED_OUT]
            assert len(numbers_in(folder / "starts")) == 1
            farm.cli("check")
            farm.cli("record", "--output", "run.rec")
            farm.cli("replay", "run.rec", "--verify")
