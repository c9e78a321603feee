"""Read-only answers for people: why a job waits, traces, and the operators' tables."""
