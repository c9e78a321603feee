"""Real launchers, on two bots that are in separate network namespaces."""

import os
import signal
import subprocess
from contextlib import ExitStack

import pytest

from tests.support.farm import SLOTWISE
from tests.support.local import local_farm
from tests.support.machines import ADDRESSES, two_machines
from tests.support.shell import REPOSITORY, find_tool, missing, user_environment

ALL_REDUCE = r"""
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, size, sum;
    char network[64] = "";
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (readlink("/proc/self/ns/net", network, sizeof network - 1) < 0) return 1;
    printf("%d %d %d %s %s %d %s\n", rank, size, sum, network, getenv("SLOTWISE_RANK"),
           access(getenv("TMPDIR"), W_OK), getenv("EXPORTED"));
    return MPI_Finalize();
}
"""
TORCH_ALL_REDUCE = """
import torch, torch.distributed as group
group.init_process_group("gloo")
total = torch.tensor([group.get_rank() + 1])
group.all_reduce(total)
print(group.get_rank(), group.get_world_size(), total.item())
group.destroy_process_group()
"""
# The tests may run as root. UCX would take the two namespaces for one host.
MPI_SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "UCX_TLS": "tcp,self",
}


ON_BOTH = ["-n", 3, "-R", "span[ptile=2]", "-d", "gang=yes", "--wait-for-capacity"]


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    """A farm on the first machine, and a bot on each."""
    folder = tmp_path_factory.mktemp("launchers")
    with ExitStack() as cleanup:
        machines = cleanup.enter_context(two_machines())
        local = cleanup.enter_context(local_farm(folder / "home", [*machines[0], *SLOTWISE]))
        local.cli("up", "--no-bot")
        local.cli("tls", "--local", ADDRESSES[0], cwd=folder)
        # Each machine has a disk of its own there.
        (folder / "work").mkdir()
        for number, machine in enumerate(machines):
            # MPI takes hosts that have one name to be one host.
            script = f"""
                hostname m{number}; mount -t tmpfs none {folder}/work; set -a; . ./bot.env
                exec slotwise bot --slots 2 -d gang=yes --user root --trust '*' \\
                    --work-dir {folder}/work/bot"""
            command = [*machine, find_tool("unshare"), "--uts", "--mount", "sh", "-ec", script]
            bot = subprocess.Popen(command, cwd=folder / "slotwise-join", env=user_environment())
            cleanup.callback(bot.wait, 60)
            cleanup.callback(bot.send_signal, signal.SIGINT)
        yield local


def installed(name):
    prefix = REPOSITORY / ".tools" / name
    return prefix if prefix.exists() else missing(name)


@pytest.mark.parametrize(("mpi", "launcher"), [("mpich", "mpiexec"), ("openmpi", "mpirun")])
def test_an_all_reduce_spans_the_hosts_with_no_options(local, tmp_path, mpi, launcher):
    prefix = installed(mpi)
    (tmp_path / "sum.c").write_text(ALL_REDUCE)
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lmpi"]
    subprocess.run([find_tool("cc"), "sum.c", "-o", "sum", *flags], cwd=tmp_path, check=True)
    settings = [f"--env={name}={value}" for name, value in MPI_SETTINGS.items()]
    script = f"EXPORTED=yes {prefix}/bin/{launcher} ./sum"
    command = ["--time-limit=120s", "--grace=1s", "--", "sh", "-c", script]
    done = local.cli("run", *ON_BOTH, *settings, *command, cwd=tmp_path)
    rows = sorted(line.split() for line in done.stdout.splitlines())
    here, there = rows[0][3], rows[-1][3]
    assert here != there
    assert rows == [
        ["0", "3", "3", here, "0", "0", "yes"],
        ["1", "3", "3", here, "0", "0", "yes"],
        ["2", "3", "3", there, "1", "0", "yes"],
    ]


@pytest.mark.parametrize("mpi", ["mpich", "openmpi"])
def test_ranks_start_beside_their_own_hosts_inputs(local, tmp_path, mpi):
    (tmp_path / "part").mkdir()
    (tmp_path / "part/where").write_text('#!/bin/sh\necho "$SLOTWISE_RANK $(pwd -P) $HOME"\n')
    (tmp_path / "part/where").chmod(0o755)
    settings = [f"--env={name}={value}" for name, value in MPI_SETTINGS.items()]
    script = f"cd part; {installed(mpi)}/bin/mpiexec ./where"
    command = ["--input=part", "--time-limit=120s", "--grace=1s", "--", "sh", "-c", script]
    done = local.cli("run", *ON_BOTH, *settings, *command, cwd=tmp_path)
    ranks, folders, homes = zip(*sorted(map(str.split, done.stdout.splitlines())), strict=True)
    assert ranks == ("0", "0", "1")
    assert folders[0] == folders[1] != folders[2] and folders[2].endswith("/part")
    assert len(set(homes)) == 1


def test_torchrun_finds_its_peers(local, tmp_path):
    """PyTorch is too large to fetch for every run, so name its `torchrun` to have this tried."""
    if not (torchrun := os.environ.get("SLOTWISE_TEST_TORCHRUN")):
        pytest.skip("set SLOTWISE_TEST_TORCHRUN")
    (tmp_path / "sum.py").write_text(TORCH_ALL_REDUCE)
    done = local.cli("run", *ON_BOTH, "--launch", "all", "--", torchrun, "sum.py", cwd=tmp_path)
    assert sorted(done.stdout.splitlines()) == ["0 2 3", "1 2 3"]
