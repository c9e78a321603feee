"""Picks the driver for an attempt. A new driver is a module beside this one, and a line here."""

from typing import TYPE_CHECKING

from slotwise.bot.keeper.drivers.interface import Driver
from slotwise.bot.keeper.drivers.process import ProcessDriver
from slotwise.bot.keeper.wire import KeeperSettings

if TYPE_CHECKING:
    from slotwise.v1.task_pb2 import Task


def choose_driver(task: "Task", settings: KeeperSettings) -> Driver:
    processes = ProcessDriver(task.mem_limit_mib * 2**20, settings.cgroup)
    if not task.image:
        return processes
    from slotwise.bot.keeper.drivers.container.driver import ContainerDriver

    return ContainerDriver(task, settings, processes)
