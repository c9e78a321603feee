"""A request as the scheduler sees it. The language itself is in `slotwise.request`."""
