"""The SQL of the push queue."""
