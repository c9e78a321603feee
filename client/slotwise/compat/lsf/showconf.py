"""The commands from which tools learn how the cluster is set up."""

import os
import time
from collections.abc import Sequence

from slotwise.common.errors import InputError
from slotwise.compat.jobs import all_bots, read_farm
from slotwise.compat.lsf.configuration import CLUSTER, UNIT_SETTING, conf_folder, site_unit
from slotwise.compat.lsf.jobs import default_queues
from slotwise.compat.lsf.resources import default_scope
from slotwise.compat.options import Syntax
from slotwise.terminal.connect import connect
from slotwise.terminal.output import print_table


def badmin(words: Sequence[str]) -> int:
    """Show the settings that tools read. Only `badmin showconf mbd` is supported."""
    return _show_conf("badmin", "mbd", words)


def lsadmin(words: Sequence[str]) -> int:
    """Show the settings that tools read. Only `lsadmin showconf lim` is supported."""
    return _show_conf("lsadmin", "lim", words)


def _show_conf(program: str, daemon: str, words: Sequence[str]) -> int:
    if list(words[:2]) != ["showconf", daemon]:
        raise InputError(f"only `{program} showconf {daemon}` is supported; see `slotwise --help`")
    folder = conf_folder()
    print(f"{daemon.upper()} configuration at {time.ctime()}")
    _print_settings(dict.fromkeys(("LSB_SHAREDIR", "LSF_CONFDIR", "LSF_ENVDIR"), str(folder)))
    return 0


def _print_settings(settings: dict[str, str]) -> None:
    unit = site_unit()
    for name, value in (settings | ({UNIT_SETTING: unit} if unit else {})).items():
        print(f"\t{name} = {value}")


def bparams(words: Sequence[str]) -> int:
    """Show the batch settings as LSF does. The options are -a and -l."""
    options, _ = Syntax("bparams", flags=("-a", "-l")).parse_anywhere(words)
    queues = " ".join(default_queues()) or "default"
    if not options:
        print(f"Default Queues:  {queues}")
        return 0
    with connect() as client:
        per_slot = default_scope(read_farm(client), "mem") == "slot"
    print("lsb.params configuration")
    _print_settings({"DEFAULT_QUEUE": queues, "RESOURCE_RESERVE_PER_TASK": "NY"[per_slot]})
    return 0


def lsclusters(words: Sequence[str]) -> int:
    """Name the cluster, and count its hosts, as LSF does."""
    Syntax("lsclusters", flags=("-w",)).parse_anywhere(words)
    with connect() as client:
        hosts = sum(1 for _ in all_bots(client))
        server = client.connection.server.rpartition(":")[0] or os.uname().nodename
    print_table(
        ("CLUSTER_NAME", "STATUS", "MASTER_HOST", "ADMIN", "HOSTS", "SERVERS"),
        [(CLUSTER, "ok", server, "-", hosts, hosts)],
    )
    return 0
