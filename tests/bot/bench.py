"""Real bots on a real farm, for one test."""

import os

from slotwise.client.specs import TaskSpec
from slotwise.v1.pools_pb2 import ListBotsRequest
from tests.bot.support import numbers_in
from tests.support.waiting import wait_until


class Bench:
    """One test's bots, and tasks that can run only on them."""

    def __init__(self, farm, folder):
        self.farm, self.folder, self.client = farm, folder, farm.client()
        self.dimension = f"test={os.urandom(4).hex()}"
        self.bots = []

    def add_bot(self, *arguments, **options):
        self.bots.append(self.farm.add_bot("-d", self.dimension, *arguments, **options))
        return self.bots[-1]

    def submit(self, command, **options):
        options.setdefault("cwd", self.folder)
        return self.client.submit(TaskSpec(command, dimensions=self.dimension, **options))

    def wait(self, task_id):
        return self.client.wait(task_id, timeout=60)

    def run(self, command, **options):
        return self.wait(self.submit(command, **options))

    def pids(self, count=1):
        return wait_until(lambda: numbers_in(self.folder / "pids", count))

    def listed(self, bot):
        bots = self.client.pools.ListBots(ListBotsRequest()).bots
        return next(listed for listed in bots if listed.name == bot.name)

    def close(self):
        for bot in self.bots:
            bot.expected_up = False
            bot.destroy()
