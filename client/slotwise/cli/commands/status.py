import os
from typing import Any

from google.protobuf.empty_pb2 import Empty

from slotwise.cli.probe import find_trouble
from slotwise.client.blocking import Client
from slotwise.client.connection import NoFarmError
from slotwise.client.errors import SlotwiseError
from slotwise.client.retries import CALL_TIMEOUT_SECONDS, is_transient
from slotwise.common.home import Home, read_json
from slotwise.common.units import format_duration
from slotwise.local.config import Config
from slotwise.local.processes import is_running, live_pids, read_plan
from slotwise.terminal.connect import connect
from slotwise.terminal.output import JsonOption, print_fields, print_json, say, to_json
from slotwise.v1.admin_pb2 import FarmStatus

_TROUBLED_SECONDS = 3


def status(json: JsonOption = False) -> None:
    """Show health and backlog, and the local farm's processes.

    Exits 1 if the API or its database is silent.
    """
    _check_local_farm_is_up()
    report = to_json(FarmStatus())
    failure = None
    try:
        with connect(retry_seconds=0) as client:
            report = to_json(_ask(client))
            report["server"] = client.connection.server
    except (NoFarmError, SlotwiseError) as error:
        failure = error
    _add_local_farm(report)
    is_outage = isinstance(failure, SlotwiseError) and is_transient(failure)
    if failure and not (is_outage or report.get("processes")):
        raise failure
    report["healthy"] = not failure and not report["warnings"]
    if json:
        if failure:
            report["warnings"].insert(0, str(failure))
        print_json(report)
    else:
        _print(report)
    if failure:
        raise failure


def _ask(client: Client) -> FarmStatus:
    """Waits for the count of a large backlog, but not for an API or a database that is stuck."""
    trouble = find_trouble(client.connection.server, client.connection.tls_ca)
    try:
        reply: FarmStatus = client.admin.GetStatus(
            Empty(), timeout=_TROUBLED_SECONDS if trouble else CALL_TIMEOUT_SECONDS
        )
    except SlotwiseError as error:
        if trouble and is_transient(error):
            raise SlotwiseError(error.code, f"work can't be stored: {trouble}") from None
        raise
    return reply


def _check_local_farm_is_up() -> None:
    """Recognises a stopped local farm, whose `slotwise env` settings are still in the shell."""
    home = Home.find()
    port = Config.load(home).ports.get("api")
    if os.environ.get("SLOTWISE_SERVER") == f"127.0.0.1:{port}" and not is_running(home):
        raise NoFarmError("SLOTWISE_SERVER is the local farm, which is down; run `slotwise up`")


def _add_local_farm(report: dict[str, Any]) -> None:
    home = Home.find()
    farm = read_json(home.farm)
    if not farm or os.environ.get("SLOTWISE_SERVER", "").strip() not in ("", farm["server"]):
        return
    pids = live_pids(home)
    report["home"] = str(home.path)
    report["processes"] = [{"role": role, "pid": pid} for role, pid in pids.items()]
    report["supervisor_pid"] = home.supervisor_pid()
    if not report["supervisor_pid"]:
        report["warnings"].append("the supervisor has died; `slotwise up` starts another")
    if home.is_disk_full():
        report["warnings"].append(f"the disk that holds {home.path} is full")
    for role in read_plan(home):
        if role not in pids:
            report["warnings"].append(f"the {role} process is down; see {home.log(role)}")


def _print(report: dict[str, Any]) -> None:
    fields = []
    if "server" in report:
        fields += [("Server", f"{report['server']}, version {report['version']}")]
        fields += [(f"Pool {one['pool']}", _leader(one)) for one in report["backends"]]
        fields += _backlog(report)
    if "home" in report:
        processes = ", ".join(f"{one['role']} {one['pid']}" for one in report["processes"])
        fields += [("Local farm", report["home"]), ("Processes", processes)]
    print_fields([*fields, ("Health", "good" if report["healthy"] else "needs attention")])
    for warning in report["warnings"]:
        say(f"warning: {warning}")


def _leader(backend: dict[str, Any]) -> str:
    if backend["alive"]:
        return f"led by {backend['address']}, epoch {backend['epoch']}"
    return "no leader"


def _backlog(report: dict[str, Any]) -> list[tuple[str, str]]:
    tasks = ", ".join(f"{count:,} {state.lower()}" for state, count in report["tasks"].items())
    if report["suspended_tasks"]:
        tasks += f"; of the running, {report['suspended_tasks']:,} suspended"
    queue = f"{report['push_queue_items']:,} items"
    if report["push_queue_items"]:
        queue += f", the oldest {format_duration(report['push_queue_age'])} old"
    return [
        ("Tasks", tasks),
        ("Push queue", queue),
        ("Dead letters", f"{report['dead_letters']:,}"),
    ]
