"""A local farm, driven as a user would."""

import json
from contextlib import contextmanager

from slotwise.client.blocking import Client
from slotwise.common.home import Home, read_json
from slotwise.local.processes import live_pids
from tests.support.farm import SLOTWISE, run_cli
from tests.support.shell import user_environment


class Local:
    def __init__(self, path, program, settings):
        self.home = Home(path)
        self.program = program
        self.env = user_environment(SLOTWISE_HOME=path, **settings)

    def cli(self, *arguments, env=None, **options):
        return run_cli(*arguments, env=self.env | (env or {}), program=self.program, **options)

    def json(self, *arguments, **options):
        return json.loads(self.cli(*arguments, "--json", **options).stdout)

    def client(self):
        farm = read_json(self.home.farm)
        return Client(farm["server"], farm["token"], tls_ca=farm["tls_ca"])

    def pids(self):
        return live_pids(self.home)


@contextmanager
def local_farm(path, program=SLOTWISE, **settings):
    """Does not start it, but stops it."""
    local = Local(path, program, settings)
    try:
        yield local
    finally:
        if path.exists():
            run_cli("down", env=local.env)
