"""dask-jobqueue computes on a worker that is a job, and cancels its jobs as it scales down."""

import os
import subprocess
from pathlib import Path

import dask_jobqueue
from distributed import Client
from steps import FRONT_END, wait_until

CLUSTER, JOB_ID, STATE_COMMAND, FAILED = {
    "lsf": (dask_jobqueue.LSFCluster, "LSB_JOBID", ["bjobs", "-noheader", "-o", "stat"], "EXIT"),
    "slurm": (
        dask_jobqueue.SLURMCluster,
        "SLURM_JOB_ID",
        ["sacct", "-Xno", "state", "-j"],
        "FAILED",
    ),
}[FRONT_END]

with CLUSTER(cores=1, memory="1GB") as cluster, Client(cluster) as client:
    cluster.scale(jobs=1)
    assert client.submit(sum, client.map(abs, range(-4, 1))).result() == 10
    assert client.submit(os.getenv, JOB_ID).result().isdigit()
    assert isinstance(client.submit(int, "x").exception(), ValueError)

# The tool never asks how a job ended, so this looks for it, with the id that the tool read.
with CLUSTER(cores=1, memory="1GB", job_script_prologue=["exit 3"]) as cluster:
    cluster.scale(jobs=1)
    wait_until(lambda: any(job.job_id for job in cluster.workers.values()))
    (job_id,) = (job.job_id for job in cluster.workers.values())
    wait_until(lambda: FAILED in subprocess.check_output([*STATE_COMMAND, job_id], text=True))

with CLUSTER(cores=1, memory="1GB", job_script_prologue=["touch started; sleep 600"]) as cluster:
    cluster.scale(jobs=1)
    wait_until(Path("started").exists)
