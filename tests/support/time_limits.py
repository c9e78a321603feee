"""Timing out a command once it is ready for that, however long it took to start."""

import time

from slotwise.client import SlotwiseError
from tests.support.waiting import wait_until


def run_out_of_time(client, task_id):
    """Gives a running task a time limit that it is about to reach."""
    began = client.get(task_id).start_time.ToNanoseconds() / 1e9

    def is_accepted():
        try:
            return client.move(task_id, time_limit=time.time() - began + 0.5)
        except SlotwiseError as error:
            assert "has already run for" in error.message
            return None

    wait_until(is_accepted)
