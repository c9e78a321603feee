"""The process that leads a pool: its election, its loop, and its background jobs."""
