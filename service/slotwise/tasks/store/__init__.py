"""The rows of tasks, and all the SQL that reads and writes them."""
