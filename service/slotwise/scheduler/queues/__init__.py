"""Pending jobs: their groups, their order, and the gates that they wait behind."""
