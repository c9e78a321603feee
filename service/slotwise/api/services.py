"""The API's services, and the parts that they share."""

from slotwise.api.admin_service import AdminService
from slotwise.api.attempts_service import AttemptsService
from slotwise.api.pools_service import PoolsService
from slotwise.api.settings import ApiSettings
from slotwise.api.tasks_service import TasksService
from slotwise.db.database import Database
from slotwise.db.notifications import Listener
from slotwise.files.service import FilesService
from slotwise.server.leaders import Leaders
from slotwise.server.rpc import RpcServer
from slotwise.server.tokens import Authenticator
from slotwise.tasks.queries.explaining import Explainer
from slotwise.tasks.queries.finder import TaskFinder
from slotwise.tasks.queries.following import OutputFollower
from slotwise.tasks.queries.watching import EndWatcher, OutputNews
from slotwise.tasks.rules import RulesCache
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.admission import Admission
from slotwise.tasks.submit.retrier import Retrier
from slotwise.tasks.submit.submitter import Submitter
from slotwise.tasks.transitions.commits import TransitionRunner
from slotwise.tasks.transitions.control import TaskControl
from slotwise.v1 import admin_pb2, attempts_pb2, dashboard_pb2, files_pb2, pools_pb2, tasks_pb2
from slotwise.web.server import Dashboard
from slotwise.web.sessions import Sessions
from slotwise.web.visit import Backing


class Services:
    def __init__(self, settings: ApiSettings, database: Database) -> None:
        self.database = database
        self.listener = Listener(database.url)
        self.authenticator = Authenticator(database, self.listener)
        self.leaders = Leaders(database, self.listener, settings.tls_ca)
        self.watcher = EndWatcher(database, self.listener)
        self.store = store = TaskStore(database)

        rules = RulesCache(database, self.listener)
        finder = TaskFinder(store)
        transitions = TransitionRunner(store)
        submitter = Submitter(store, Admission(store, rules), settings.max_unfinished_per_user)
        retrier = Retrier(store, finder, submitter)

        self.pools = PoolsService(database, self.leaders, rules)
        self.attempts = AttemptsService(store, transitions, rules)
        self.admin = AdminService(store, self.authenticator, retrier, self.pools.get_pool_usage)
        self.tasks = TasksService(
            submitter=submitter,
            finder=finder,
            transitions=transitions,
            control=TaskControl(store, finder, rules),
            retrier=retrier,
            explainer=Explainer(store, finder, self.pools, rules),
            follower=OutputFollower(database, finder, OutputNews(self.listener)),
            watcher=self.watcher,
        )
        self.files = FilesService(database, store)
        backing = Backing(
            database, self.authenticator, Sessions(database), self.tasks, self.pools, self.admin
        )
        self.dashboard = Dashboard(settings, backing)

    def add_to(self, server: RpcServer) -> None:
        server.add(tasks_pb2.DESCRIPTOR.services_by_name["Tasks"], self.tasks)
        server.add(attempts_pb2.DESCRIPTOR.services_by_name["Attempts"], self.attempts)
        server.add(admin_pb2.DESCRIPTOR.services_by_name["Admin"], self.admin)
        server.add(pools_pb2.DESCRIPTOR.services_by_name["Pools"], self.pools)
        server.add(files_pb2.DESCRIPTOR.services_by_name["Files"], self.files)
        server.add(dashboard_pb2.DESCRIPTOR.services_by_name["Dashboard"], self.dashboard)
