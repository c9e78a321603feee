"""Parsing of resource requests, kept out of the leader's tick."""
