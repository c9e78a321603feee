import subprocess

from slotwise.v1.task_pb2 import Task
from tests.bot.bench import Bench
from tests.bot.support import sh
from tests.support.shell import find_tool

SHIFTED_CLOCK = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME) now->tv_sec += 600;
    return result;
}
"""


def test_a_clock_ten_minutes_off_changes_nothing(make_farm, tmp_path):
    bench = Bench(make_farm(bots=0), tmp_path)
    library = bench.folder / "clock.so"
    build = [find_tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(build, input=SHIFTED_CLOCK, text=True, check=True)
    bench.add_bot(env={"LD_PRELOAD": str(library)})
    task = bench.run(sh("sleep 0.2; date +%s"), time_limit="1m")
    bots_time = int(bench.client.read_output(task.id)[0])
    assert task.state == Task.SUCCEEDED
    assert 540 < bots_time - task.attempts[0].end_time.seconds <= 600
