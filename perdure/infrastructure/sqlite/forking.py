"""Keeps open SQLite connections from crossing a fork.

SQLite remembers, for the whole process, which locks it holds on a file. A forked child inherits that memory
but not the locks, so even its own new connections would go without them. Another process could then delete
the write-ahead log while the child commits to it. So a fork waits for the work in flight, and closes every
connection. Each is opened again when it is next needed.
"""

import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TypeVar
from weakref import WeakSet

T = TypeVar("T")


class KeptConnection:
    """A connection that stays open between uses, until the process forks."""

    def __init__(self, connect: Callable[[], sqlite3.Connection]) -> None:
        self._connect = connect
        self._db: sqlite3.Connection | None = None
        # Reentrant, as a fork closes the connection while it holds this.
        self.in_use = threading.RLock()
        with _listing:
            _connections.add(self)

    def use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self.in_use:
            self._db = self._db or self._connect()
            return work(self._db)

    def close(self) -> None:
        with self.in_use:
            if self._db:
                self._db.close()
                self._db = None


_connections: WeakSet[KeptConnection] = WeakSet()
_listing = threading.Lock()
_held_over_fork = ExitStack()


def _before_fork() -> None:
    _held_over_fork.enter_context(_listing)
    for connection in list(_connections):
        _held_over_fork.enter_context(connection.in_use)
        connection.close()


def _after_fork() -> None:
    _held_over_fork.pop_all().close()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
