"""The way in for new tasks and retries: checks, defaults, limits and the commit."""
