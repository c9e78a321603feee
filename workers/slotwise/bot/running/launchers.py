"""What lets `mpiexec`, `mpirun` and `torchrun` find a task's hosts with no options and no ssh."""

import shlex
import sys

from slotwise.bot.addresses import LOOPBACK, interface_of
from slotwise.bot.attempt import ClaimedAttempt
from slotwise.bot.keeper.wire import TemporaryFile
from slotwise.common.launchers import (
    HOSTFILE_VARIABLES,
    HYDRA_OPTIONS_FILE,
    RSH_SETTINGS,
    RSH_VARIABLES,
    SHARED_HOST_SETTINGS,
)
from slotwise.v1.task_pb2 import Task

_RSH = f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -EPm slotwise.cli.rsh "$@"\n'


def launcher_variables(attempt: ClaimedAttempt) -> dict[str, str]:
    """The task's own variables outrank these."""
    variables = {"SLOTWISE_ADDRESSES": ",".join(_addresses(attempt))}
    if _is_parallel(attempt):
        variables |= SHARED_HOST_SETTINGS
    if addresses := attempt.addresses:
        rank, port = attempt.placement.rank, str(attempt.meeting_port)
        variables |= RSH_SETTINGS | {"MASTER_ADDR": addresses[0], "MASTER_PORT": port}
        if attempt.task.launch == Task.ALL:
            # torchrun takes the default of each option from a variable with this prefix.
            variables |= {"PET_MASTER_ADDR": addresses[0], "PET_MASTER_PORT": port}
            variables |= {"PET_NNODES": str(len(addresses)), "PET_NODE_RANK": str(rank)}
        # Gloo would go by the host's name, which often stands for a loopback address.
        if interface := interface_of(addresses[rank]):
            variables["GLOO_SOCKET_IFNAME"] = interface
    return variables


def launcher_files(attempt: ClaimedAttempt) -> tuple[TemporaryFile, ...]:
    if not _is_parallel(attempt):
        return ()
    slots = (host.resources.get("slots", 0) for host in attempt.placement.allocation.hosts)
    # A line for each slot is the one form that both MPIs read.
    lines = (f"{host}\n" * count for host, count in zip(_addresses(attempt), slots, strict=False))
    hostfile = (".slotwise-hosts", "".join(lines), 0o444, HOSTFILE_VARIABLES)
    rsh = (".slotwise-rsh", _RSH, 0o555, RSH_VARIABLES)
    # In a scratch directory, this keeps MPICH's ranks wherever the stand-in for ssh starts them.
    options = (HYDRA_OPTIONS_FILE, "-wdir /proc/self/cwd\n", 0o444, ())
    return (hostfile, rsh, options) if attempt.addresses else (hostfile,)


def _addresses(attempt: ClaimedAttempt) -> tuple[str, ...]:
    return attempt.addresses or (LOOPBACK,)


def _is_parallel(attempt: ClaimedAttempt) -> bool:
    return bool(attempt.addresses) or attempt.reserved("slots") > 1
