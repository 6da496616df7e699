"""`sqlite://`: one file, shared by any number of processes on one machine."""

from perdure.infrastructure.sqlite.backend import SqliteBackend

__all__ = ["SqliteBackend"]
