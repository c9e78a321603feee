"""LSF's commands, for the scripts and tools that were written for them."""

from slotwise.compat.front_end import FrontEnd

LSF = FrontEnd(
    scheduler="LSF",
    programs={
        "bsub": "Submit with LSF's options.",
        "bjobs": "List jobs as LSF does.",
        "bkill": "Cancel or signal jobs.",
        "bstop": "Suspend or hold jobs.",
        "bresume": "Resume or release jobs.",
        "brequeue": "Queue running jobs again.",
        "bpeek": "Show a job's output so far.",
        "bwait": "Wait for a condition on jobs.",
        "blaunch": "Run a command on a job's hosts.",
        "bqueues": "List the queues.",
        "bhosts": "List the hosts and their slots.",
        "lsload": "List the hosts and their load.",
        "bparams": "Show the batch settings.",
        "badmin": "Show the settings, with `showconf mbd`.",
        "lsadmin": "Show the settings, with `showconf lim`.",
        "lsclusters": "Name the cluster.",
    },
    failure_code=255,
    modules=dict.fromkeys(("bkill", "bstop", "bresume", "brequeue"), "control")
    | dict.fromkeys(("bqueues", "bhosts", "lsload"), "listings")
    | dict.fromkeys(("bparams", "badmin", "lsadmin", "lsclusters"), "showconf"),
    installer="configuration",
)
