"""Simulations and what-ifs, which run the scheduler on a virtual clock."""
