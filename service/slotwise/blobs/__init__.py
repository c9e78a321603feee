"""The bytes of output and files, in PostgreSQL or in an object store."""
