"""Slurm's commands, for the scripts and tools that were written for them."""

from slotwise.compat.front_end import FrontEnd

SLURM = FrontEnd(
    scheduler="Slurm",
    programs={
        "sbatch": "Submit a script with Slurm's options.",
        "srun": "Run a step of a job, or a new job.",
        "salloc": "Hold hosts for a local command.",
        "squeue": "List unfinished jobs as Slurm does.",
        "sacct": "List past jobs as Slurm does.",
        "scancel": "Cancel or signal jobs.",
        "sinfo": "List the partitions and nodes.",
        "scontrol": "Show, hold, requeue or change jobs.",
        "sacctmgr": "Say that accounts need no registering.",
        "sshare": "Say that accounts have no shares.",
    },
    failure_code=1,
    modules=dict.fromkeys(("sacctmgr", "sshare"), "accounts") | {"salloc": "allocation"},
    version="slurm 22.05.8",
)
