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

POOL_GAUGES = (PENDING, RUNNING, OLDEST_WAIT, BOTS)
