from datetime import datetime, timedelta

import pytest

from slotwise.tasks.queries.explaining import _add_own_part
from slotwise.v1.pools_pb2 import Explanation
from slotwise.v1.task_pb2 import Attempt, Task

CREATED = datetime(2026, 1, 1)
MINUTE = timedelta(minutes=1)


@pytest.mark.parametrize(
    ("minutes_in_queue", "expected"),
    [(10, [("HOST_RESOURCES", 10)]), (3, [("HELD", 7), ("HOST_RESOURCES", 3)])],
)
def test_an_earlier_spell_in_the_queue_is_not_called_a_hold(minutes_in_queue, expected):
    attempt = Attempt(queue_time=CREATED + 10 * MINUTE)
    task = Task(state=Task.SUCCEEDED, create_time=CREATED, attempts=[attempt])
    explanation = Explanation()
    explanation.timeline.add(
        start_time=CREATED, duration=minutes_in_queue * MINUTE, reason="HOST_RESOURCES"
    )
    _add_own_part(explanation, task)
    spans = [(span.reason, span.duration.seconds / 60) for span in explanation.timeline]
    assert spans == expected
