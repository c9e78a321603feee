"""How suspension is shown. In the API a suspended task is RUNNING, and people see it set apart."""

from slotwise.v1.task_pb2 import Attempt, Task

SUSPENDED = "SUSPENDED"
"""What commands, pages and filters call it. It is never the value of a task's `state`."""


def shown_state(run: Task | Attempt) -> str:
    if isinstance(run, Task):
        return SUSPENDED if run.suspended else Task.State.Name(run.state)
    return SUSPENDED if run.HasField("suspend_time") else Attempt.State.Name(run.state)


def element_counts(array: Task) -> dict[str, int]:
    """How many elements are in each state, with the suspended ones apart from the running."""
    counts = dict(array.array_counts)
    if array.suspended_elements:
        counts["RUNNING"] -= array.suspended_elements
        counts[SUSPENDED] = array.suspended_elements
    return counts
