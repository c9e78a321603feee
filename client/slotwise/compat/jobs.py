"""What every front end asks of the farm: a user's jobs, its hosts and its farm file."""

import getpass
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import grpc

from slotwise.client import Client, SlotwiseError, Task
from slotwise.client.connection import default_pool
from slotwise.client.stubs import pages
from slotwise.v1 import pools_pb2
from slotwise.v1.tasks_pb2 import TaskFilter

if TYPE_CHECKING:
    from slotwise.farmfile.model import Farm

UNFINISHED = ("WAITING", "PENDING", "RUNNING")


def recent_jobs(client: Client, where: TaskFilter, ended_within_seconds: float = 0) -> list[Task]:
    """Returns the matching tasks that are unfinished or ended that recently, oldest first.

    The server reads no older task, so this is quick however many it has stored.
    """
    if ended_within_seconds:
        where.ended_after.seconds = max(0, int(time.time() - ended_within_seconds))
    else:
        where.states[:] = map(Task.State.Value, UNFINISHED)
    return list(client.list_tasks(where))[::-1]


def farm_user(client: Client, name: str) -> str:
    """Scripts say `-u $USER` for themselves, whatever name their token has."""
    return client.user_name() if name == getpass.getuser() else name


def find_job(client: Client, task_id: str) -> Task | None:
    try:
        return client.get(task_id)
    except SlotwiseError as error:
        if error.code != grpc.StatusCode.NOT_FOUND:
            raise
        return None


def all_bots(client: Client) -> Iterator[pools_pb2.Bot]:
    for page in pages(client.pools.ListBots, pools_pb2.ListBotsRequest(pool=default_pool())):
        yield from page.bots


def read_farm(client: Client) -> "Farm":
    """Returns the farm file in force. Its parser is slow to load, so ask only when it matters."""
    from slotwise.farmfile.load import load_farm

    return load_farm(client.pools.GetFarm(pools_pb2.GetFarmRequest(pool=default_pool())).text)
