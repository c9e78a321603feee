"""Defaults on which the service, the bots and the client must agree."""

DEFAULT_GRACE_SECONDS = 30
