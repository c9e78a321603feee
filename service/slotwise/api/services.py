"""The API's services, and the parts that they share."""

from slotwise.api.admin_service import AdminService
from slotwise.api.admission import Admission
from slotwise.api.attempts_service import AttemptsService
from slotwise.api.commits import Transitions
from slotwise.api.explaining import Explainer
from slotwise.api.farms import Farms
from slotwise.api.following import Follower
from slotwise.api.intake import Intake
from slotwise.api.pools_service import PoolsService
from slotwise.api.reader import Reader
from slotwise.api.retrying import Retrier
from slotwise.api.settings import ApiSettings
from slotwise.api.steering import Steering
from slotwise.api.tasks_service import TasksService
from slotwise.api.watching import EndWatcher, OutputNews
from slotwise.db.database import Database
from slotwise.db.notifications import Listener
from slotwise.files.service import FilesService
from slotwise.server.leaders import Leaders
from slotwise.server.rpc import RpcServer
from slotwise.server.tokens import Authenticator
from slotwise.tasks.store import TaskStore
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

        farms = Farms(database, self.listener)
        reader = Reader(store)
        transitions = Transitions(store)
        intake = Intake(store, Admission(store, farms), settings.max_unfinished_per_user)
        retrier = Retrier(store, reader, intake)

        self.pools = PoolsService(database, self.leaders, farms)
        self.attempts = AttemptsService(store, transitions, farms)
        self.admin = AdminService(store, self.authenticator, retrier, self.pools.get_pool_usage)
        self.tasks = TasksService(
            intake=intake,
            reader=reader,
            transitions=transitions,
            steering=Steering(store, reader, farms),
            retrier=retrier,
            explainer=Explainer(store, reader, self.pools, farms),
            follower=Follower(database, reader, OutputNews(self.listener)),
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
