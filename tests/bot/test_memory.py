"""Counting memory, and choosing a task when it runs short. The cgroups here are plain files."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from slotwise.bot import cgroups
from slotwise.bot.host import detect_worker
from slotwise.bot.keeper.drivers.cgroup import MemoryCgroup
from slotwise.bot.running import shortage
from slotwise.bot.settings import BotSettings
from slotwise.v1.task_pb2 import Attempt
from tests.bot.support import needs_root, numbers_in, open_host, placed, python
from tests.support.waiting import eventually

MIB = 2**20
MAPS_A_FILE = """
import mmap, sys, time
with open("{path}") as file:
    pages = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
pages[::4096]
time.sleep(0.5)
"""
# Eight processes of another user share 100 MB, and root measures them with Docker's capabilities.
MEASURES_WITHOUT_PTRACE = """
import ctypes, os
from slotwise.bot.keeper.memory import held_bytes
from slotwise.bot.keeper.tree import PR_SET_DUMPABLE, descendants, prctl

(ready, tell), (wait, release) = os.pipe(), os.pipe()
if not os.fork():
    os.close(release)
    os.setgid(65534), os.setuid(65534), prctl(PR_SET_DUMPABLE, 1)
    shared = b"x" * 100_000_000
    os.fork(), os.fork(), os.fork()
    os.write(tell, b"."), os.read(wait, 1), os._exit(0)
for _ in range(8):
    os.read(ready, 1)
libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522), (ctypes.c_uint32 * 6)()
libc.capget(header, sets)
sets[:] = [sets[0] & 0xA80425FB] * 2 + [0] * 4
assert libc.capset(header, sets) == 0
pids = descendants(os.getpid(), 0)
try:
    open(f"/proc/{pids[0]}/smaps_rollup").read()
except PermissionError:
    print(len(pids), held_bytes(pids))
"""
HOLDS = """
import os, time
for _ in range({forks}):
    os.fork()
held = b"x" * ({mebibytes} << 20)
with open("pids", "a") as file:
    print(os.getpid(), file=file)
while not os.path.exists("go"):
    time.sleep(0.05)
"""


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / "draft").write_text(f"{text}\n")
        (folder / "draft").replace(folder / name)


@pytest.fixture
def mount(tmp_path, monkeypatch):
    """Puts the bot in cgroups below `tmp_path`, as /proc would describe them."""

    def describe(memberships, *mounts):
        lines = [
            f"36 27 0:32 {root} {tmp_path / name} rw shared:9 - {kind} cgroup rw,{name}"
            for root, name, kind in mounts
        ]
        write(tmp_path / "proc", {"cgroup": memberships, "mountinfo": "\n".join(lines)})
        monkeypatch.setattr(cgroups, "_PROC", tmp_path / "proc")

    return describe


async def test_a_mapped_file_does_not_count_against_the_cap(host):
    # Unlike /tmp, this is not held in memory.
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
        file.truncate(200_000_000)
        ran = await host.run(python(MAPS_A_FILE.format(path=file.name)), mem_limit_mib=100)
    assert ran.result.state == Attempt.SUCCEEDED


async def test_shared_memory_counts_against_the_cap(host):
    script = (
        "import mmap, time\nm = mmap.mmap(-1, 60 << 20)\nm[::4096] = bytes(15360)\ntime.sleep(600)"
    )
    assert (await host.run(python(script), mem_limit_mib=40)).result.killed_by_mem_limit


@needs_root
def test_shared_pages_count_once_with_a_containers_capabilities():
    output = subprocess.check_output([sys.executable, "-c", MEASURES_WITHOUT_PTRACE], timeout=120)
    count, size_bytes = map(int, output.split())
    assert count == 8
    assert 95e6 < size_bytes < 200e6


@pytest.mark.parametrize("root", ["/", "/docker/abc"])
def test_a_bot_offers_its_share_under_cgroup_v1(mount, tmp_path, root):
    mount(
        "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/",
        (root, "memory", "cgroup"),
        (root, "cpu,cpuacct", "cgroup"),
    )
    unlimited = {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100_000}
    write(tmp_path / "memory", {"memory.limit_in_bytes": 9223372036854771712})
    write(tmp_path / "cpu,cpuacct", unlimited)
    assert cgroups.own_limits() == (float("inf"), float("inf"))

    own = Path("/docker/abc").relative_to(root)
    write(tmp_path / "memory" / own, {"memory.limit_in_bytes": 300 * MIB})
    write(tmp_path / "cpu,cpuacct" / own, unlimited | {"cpu.cfs_quota_us": 50_000})
    offered = detect_worker(BotSettings("", "", "bot")).capacities
    assert (offered["slots"], offered["mem"]) == (1, 300)

    stat = f"total_cache {200 * MIB}\ntotal_rss {90 * MIB}\ntotal_shmem {10 * MIB}"
    write(tmp_path / "memory" / own, {"memory.stat": stat})
    assert [one.room_bytes(0) for one in cgroups.memory_limits()] == [200 * MIB]


@pytest.mark.parametrize(
    ("at_cap", "kills", "is_blamed"), [(0, 0, False), (0, 1, False), (1, 0, False), (1, 2, True)]
)
def test_a_cap_is_blamed_only_for_a_kill_at_that_cap(tmp_path, at_cap, kills, is_blamed):
    cgroup = MemoryCgroup(str(tmp_path), MIB)
    (folder,) = tmp_path.iterdir()
    write(folder, {"memory.events": f"max 3\noom {at_cap}\noom_kill {kills}\noom_group_kill 0"})
    assert cgroup.close() is is_blamed


async def test_in_a_full_pod_only_the_task_furthest_over_its_reservation_dies(
    mount, tmp_path, monkeypatch
):
    mount("0::/", ("/", "pod", "cgroup2"))
    pod = {"memory.max": 256 * MIB, "memory.oom.group": 1, "memory.swap.max": 0}
    stat = "active_file {}\ninactive_file 0"
    write(tmp_path / "pod", pod | {"memory.current": 255 * MIB, "memory.stat": stat.format(2**27)})
    # The real kernel would lower the figure as the task died.
    monkeypatch.setattr(
        shortage.log,
        "warning",
        lambda *_, **__: write(tmp_path / "pod", {"memory.current": 100 * MIB}),
        raising=False,
    )
    async with open_host(tmp_path / "work") as host:
        # The first has the largest process and the most in all, but the second is further over.
        (_, within), (_, over) = (
            host.start(
                python(HOLDS.format(forks=forks, mebibytes=each)),
                cwd=str(tmp_path),
                placement=placed(mem=reserved),
            )
            for forks, each, reserved in ((0, 80, 70), (2, 12, 10))
        )
        await eventually(lambda: numbers_in(tmp_path / "pids", 5))
        write(tmp_path / "pod", {"memory.stat": stat.format(0)})
        result = (await over).result
        (tmp_path / "go").touch()
        assert (await within).result.state == Attempt.SUCCEEDED
    assert (result.state, result.killed_by_mem_limit) == (Attempt.FAILED, False)
    assert "ran short of memory" in result.message
    assert "had reserved 10M" in result.message


async def test_a_shortage_that_no_task_causes_ends_none(mount, tmp_path):
    mount("0::/", ("/", "slice", "cgroup2"))
    full = {"memory.max": 256 * MIB, "memory.current": 255 * MIB, "memory.swap.max": 0}
    write(tmp_path / "slice", full | {"memory.stat": "active_file 0\ninactive_file 0"})
    async with open_host(tmp_path / "work") as host:
        assert (await host.run(["sleep", "1.2"])).result.state == Attempt.SUCCEEDED


async def test_the_kernel_would_kill_any_command_before_the_bot(mount, tmp_path):
    own = int(Path("/proc/self/oom_score_adj").read_text())
    mount("0::/", ("/", "pod", "cgroup2"))
    write(tmp_path / "pod", {"memory.max": 100 * MIB})
    async with open_host(tmp_path / "work") as host:
        scores = [
            int((await host.run(["cat", "/proc/self/oom_score_adj"], placement=one)).stdout)
            for one in (placed(), placed(mem=25), placed(mem=100))
        ]
    assert scores == [min(1000, max(wanted, own + 1)) for wanted in (1000, 750, 1)]
