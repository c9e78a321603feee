"""Debian's Slurm, as a small cluster to compare with.

    with running_slurm(folder, nodes=2, cpus=4) as slurm:
        slurm.run("sbatch --wait --wrap hostname", cwd=folder)

Its daemons have their own network, with only loopback, and their own process ids, so they all end
together. The machine's cgroups are hidden from them. They need root, so the tests of any other user
are skipped.
"""

import os
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from tests.support.farm import clean_environment, destroy
from tests.support.shell import REPOSITORY, missing
from tests.support.waiting import wait_until

PROGRAMS = REPOSITORY / ".tools/slurm/usr"

_SETTINGS = """
ClusterName=default
SlurmctldHost=localhost
SlurmUser=root
MpiDefault=none
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=1
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
DependencyParameters=kill_invalid_depend
SlurmdParameters=config_overrides
CommunicationParameters=NoAddrCache
ReturnToService=2
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdSpoolDir={folder}/spool-%n
SlurmdPidFile={folder}/%n.pid
AccountingStorageType=accounting_storage/slurmdbd
AccountingStoreFlags=job_comment
NodeName=n[1-{nodes}] NodeHostname=localhost Port=7001-{last_port} CPUs={cpus} RealMemory={mem_mib}
PartitionName=batch Nodes=ALL Default=YES
"""
_ACCOUNTING = """
DbdHost=localhost
SlurmUser=root
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StorageUser=root
"""
# A resolver finds no IPv4 address at all on a host that has only 127.0.0.1.
_START = """
mount -t tmpfs none /sys/fs/cgroup
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo
mount -t tmpfs none /run
mkdir state database /run/munge
(umask 077 && head -c 64 /dev/urandom > key)
munged --force --key-file=key --log-file=munge.log --seed-file=seed
mariadbd --no-defaults --user=root --datadir="$PWD/database" --socket="$PWD/database/socket" \
    --skip-grant-tables --bind-address=127.0.0.1 \
    --innodb-log-file-size=8M --innodb-flush-log-at-trx-commit=0 &
until [ -S database/socket ]; do sleep 0.1; done
slurmdbd -D &
until sacctmgr -i add cluster default; do sleep 0.5; done
slurmctld -D &
for node; do slurmd -D -N "$node" -d "$(command -v slurmstepd)" & done
until [ "$(sinfo -h -t idle -o %D)" = $# ]; do sleep 0.2; done
touch ready
wait
"""


class Slurm:
    def __init__(self, pid, env):
        self._pid, self._env = pid, env

    def run(self, script, *, cwd, timeout=300):
        """Runs lines of bash on the cluster's one machine, and returns the `CompletedProcess`."""
        enter = ["nsenter", f"--target={self._pid}", "--net", "--mount", "--uts", "--pid"]
        return subprocess.run(
            [*enter, f"--wd={cwd}", "bash", "-c", script],
            env=self._env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )


@contextmanager
def running_slurm(folder, *, nodes=2, cpus=4, mem_mib=65536, more_settings=""):
    """The nodes n1, n2 and so on form the partition `batch`. `more_settings` go in slurm.conf."""
    if not (PROGRAMS / "bin/sbatch").exists():
        missing("Debian's Slurm")
    if os.geteuid():
        pytest.skip("slurmd needs root")
    sizes = {"nodes": nodes, "last_port": 7000 + nodes, "cpus": cpus, "mem_mib": mem_mib}
    (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder, **sizes) + more_settings)
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "slurmdbd.conf").write_text(_ACCOUNTING.format(folder=folder))
    (folder / "slurmdbd.conf").chmod(0o600)
    env = clean_environment() | {
        "PATH": f"{PROGRAMS}/bin:{PROGRAMS}/sbin:/usr/bin:/bin:/usr/sbin:/sbin",
        "SLURM_CONF": str(folder / "slurm.conf"),
    }
    alone = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    names = [f"n{number + 1}" for number in range(nodes)]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            [*alone, "sh", "-ec", _START, "sh", *names], cwd=folder, env=env, stdout=log, stderr=log
        )
    try:
        wait_until(lambda: (folder / "ready").exists() or process.poll() is not None, timeout=180)
        assert process.poll() is None, (folder / "log").read_text()
        yield Slurm(psutil.Process(process.pid).children()[0].pid, env)
    finally:
        destroy(process)
