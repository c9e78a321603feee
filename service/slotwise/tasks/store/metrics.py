"""What the API and the workers tell Prometheus about the endings that they store."""

from prometheus_client import Counter

TASKS_ENDED = Counter(
    "slotwise_tasks_ended_total", "Tasks and elements that ended.", ["pool", "state"]
)
ATTEMPTS_ENDED = Counter("slotwise_attempts_ended_total", "Attempts that ended.", ["pool", "state"])
