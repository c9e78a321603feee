"""Running commands in a container image.

The runtime only sets the container up. Each process then joins its namespaces and is the keeper's
own child, so nothing stands between the keeper and the command to alter signals or exit codes.
"""
