"""`sqlite://`: one file, shared by any number of processes on one machine."""

from perdure.infrastructure.sqlite.backend import SqliteBackend, SqliteHistoryProvider

__all__ = ["SqliteBackend", "SqliteHistoryProvider"]
