"""What the workflows share. They can import neither Slotwise nor the tests' helpers."""

import sys
import time

FRONT_END = sys.argv[1] if sys.argv[1:] else ""


def wait_until(condition):
    """The stage ends a workflow that waits too long."""
    while not condition():
        time.sleep(0.2)
