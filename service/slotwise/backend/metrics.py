"""What the backend tells Prometheus."""

from prometheus_client import Gauge, Histogram

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5)

CYCLE_SECONDS = Histogram(
    "slotwise_scheduler_session_seconds", "Time of one scheduler session.", buckets=_BUCKETS
)
COMMIT_SECONDS = Histogram(
    "slotwise_backend_commit_seconds", "Time to store one tick's changes.", buckets=_BUCKETS
)
LEADER = Gauge("slotwise_backend_leader", "1 while this process leads the pool.", ["pool"])
PENDING = Gauge("slotwise_queue_pending", "Reservations that wait.", ["pool", "queue"])
RUNNING = Gauge("slotwise_queue_running", "Reservations that hold room.", ["pool", "queue"])
OLDEST_WAIT = Gauge(
    "slotwise_queue_oldest_wait_seconds", "The longest wait so far.", ["pool", "queue"]
)
BOTS = Gauge("slotwise_bots", "Bots, by state.", ["pool", "state"])
CAPACITY = Gauge("slotwise_pool_capacity", "What the online bots offer.", ["pool", "resource"])
USED = Gauge("slotwise_pool_used", "What running tasks hold.", ["pool", "resource"])
QUEUE_USED = Gauge(
    "slotwise_queue_used", "What a queue's running tasks hold.", ["pool", "queue", "resource"]
)
UNMET = Gauge("slotwise_unmet_demand", "What more bots could serve.", ["pool", "resource"])
UNMATCHED = Gauge(
    "slotwise_unmatched_demand", "What only another kind of bot could serve.", ["pool", "resource"]
)
WAIT_SECONDS = Histogram(
    "slotwise_wait_seconds",
    "How long each try waited for room.",
    ["pool", "queue"],
    buckets=(0.1, 1, 10, 60, 300, 900, 3600, 4 * 3600, 12 * 3600, 24 * 3600),
)

POOL_GAUGES = (CAPACITY, USED, QUEUE_USED, UNMET, UNMATCHED, PENDING, RUNNING, OLDEST_WAIT, BOTS)
