"""Talking to the farm: the session with the backend, and each lease from claim to report."""
