"""The client's end of relays, which reach into running tasks."""
