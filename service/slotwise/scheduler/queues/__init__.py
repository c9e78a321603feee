"""Pending jobs: their groups, their order, and the index of what they wait for."""
