"""The farm file: resources, limits, namespaces, queues and scheduler settings."""
