"""The log and all that is derived from it, on Postgres or SQLite."""
