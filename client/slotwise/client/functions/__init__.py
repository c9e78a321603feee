"""Running Python functions as tasks. Only the caller and its own task unpickle anything."""
