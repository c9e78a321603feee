"""Instructions: how an API tells a bot something about an attempt that it runs."""
