"""The API's services, and the parts that they share."""

from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor

from slotwise.api.admin_service import AdminService
from slotwise.api.attempts_service import AttemptsService
from slotwise.api.files_service import FilesService
from slotwise.api.instructions_service import InstructionsService
from slotwise.api.pools_service import PoolsService
from slotwise.api.relays_service import RelaysService
from slotwise.api.settings import ApiSettings
from slotwise.api.tasks_service import TasksService
from slotwise.db.database import Database
from slotwise.db.notifications import Listener
from slotwise.instructions.courier import Courier
from slotwise.instructions.instructor import Instructor
from slotwise.relays.switchboard import Switchboard
from slotwise.server.leaders import Leaders
from slotwise.server.tokens import Authenticator
from slotwise.tasks.leader_calls import LeaderCaller
from slotwise.tasks.queries.explaining import Explainer
from slotwise.tasks.queries.finder import TaskFinder
from slotwise.tasks.queries.following import OutputFollower
from slotwise.tasks.queries.live_use import Meter
from slotwise.tasks.queries.watching import EndWatcher, OutputNews
from slotwise.tasks.rules import RulesCache
from slotwise.tasks.store.tasks import TaskStore
from slotwise.tasks.submit.admission import Admission
from slotwise.tasks.submit.retrier import Retrier
from slotwise.tasks.submit.submitter import Submitter
from slotwise.tasks.transitions.claimer import Claimer
from slotwise.tasks.transitions.commits import TransitionRunner
from slotwise.tasks.transitions.control import TaskControl
from slotwise.tasks.transitions.reporter import Reporter
from slotwise.tasks.transitions.running import RunningControl
from slotwise.v1 import (
    admin_pb2,
    attempts_pb2,
    files_pb2,
    instructions_pb2,
    pools_pb2,
    relays_pb2,
    tasks_pb2,
)

_CACHED_ROWS = 50_000


class Services:
    def __init__(self, settings: ApiSettings, database: Database) -> None:
        self.database = database
        self.listener = Listener(database.url)
        self.authenticator = Authenticator(database, self.listener)
        self.leaders = Leaders(database, self.listener, settings.tls_ca)
        self.store = store = TaskStore(database, settings.store_url, _CACHED_ROWS)
        self.instructor = Instructor(database, self.listener)
        self.switchboard = Switchboard(database, self.instructor, settings.tls_ca)
        self.courier = Courier(database, self.listener)

        rules = RulesCache(database, self.listener)
        leader_caller = LeaderCaller(database, self.leaders)
        self.finder = finder = TaskFinder(store)
        self.watcher = EndWatcher(store, finder, self.listener)
        transitions = TransitionRunner(store)
        submitter = Submitter(store, Admission(store, rules), settings.max_unfinished_per_user)
        retrier = Retrier(store, finder, submitter)

        self.pools = PoolsService(database, leader_caller, rules)
        self.attempts = AttemptsService(Reporter(store, transitions, Claimer(store, rules)))
        self.admin = AdminService(
            store, self.authenticator, retrier, self.pools.get_pool_usage, rules
        )
        self.tasks = TasksService(
            store=store,
            submitter=submitter,
            finder=finder,
            transitions=transitions,
            control=TaskControl(store, finder, rules),
            running=RunningControl(store),
            meter=Meter(self.instructor),
            retrier=retrier,
            explainer=Explainer(store, finder, leader_caller, rules),
            follower=OutputFollower(store.blobs, finder, OutputNews(self.listener)),
            watcher=self.watcher,
        )
        self.servicers: dict[ServiceDescriptor, object] = {}
        self.add(tasks_pb2.DESCRIPTOR, "Tasks", self.tasks)
        self.add(attempts_pb2.DESCRIPTOR, "Attempts", self.attempts)
        self.add(admin_pb2.DESCRIPTOR, "Admin", self.admin)
        self.add(pools_pb2.DESCRIPTOR, "Pools", self.pools)
        self.add(files_pb2.DESCRIPTOR, "Files", FilesService(store))
        instructions = InstructionsService(database, self.courier)
        self.add(instructions_pb2.DESCRIPTOR, "Instructions", instructions)
        self.add(relays_pb2.DESCRIPTOR, "Relays", RelaysService(finder, self.switchboard))

    def add(self, file: FileDescriptor, name: str, servicer: object) -> None:
        self.servicers[file.services_by_name[name]] = servicer
