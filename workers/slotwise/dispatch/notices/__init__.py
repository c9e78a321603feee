"""Sending the notices of tasks' starts and ends, by mail and to webhooks."""
