"""Keeps open SQLite connections from crossing a fork.

SQLite remembers, for the whole process, which locks it holds on a file. A forked child inherits that memory
but not the locks, so even its own new connections would go without them. Another process could then delete
the write-ahead log while the child commits to it. So a fork waits for the work in flight, and closes every
connection. Each is opened again when it is next needed.

A fork made in C, as uWSGI's is, may run no hook. Its child is refused the file. It cannot mend things by
closing what it has inherited, as that could delete a write-ahead log which others are using.
"""

import os
import sqlite3
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from perdure.kernel.core.errors import ConfigError

T = TypeVar("T")


class KeptConnection:
    """A connection that stays open between uses, until the process forks."""

    def __init__(self, path: Path, connect: Callable[[Path], sqlite3.Connection]) -> None:
        self.path = path
        self._connect = connect
        self._db: sqlite3.Connection | None = None
        self._opened_by = 0
        # Reentrant, as a fork closes the connection while it holds this.
        self.in_use = threading.RLock()
        with _listing:
            _connections[id(self)] = self

    @property
    def is_inherited(self) -> bool:
        """Whether it is open, and was opened by an ancestor of this process."""
        return self._db is not None and self._opened_by != os.getpid()

    def use(self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self.in_use:
            if self._db is None:
                self._opened_by = os.getpid()
                self._db = self._connect(self.path)
            return work(self._db)

    def close(self) -> None:
        with self.in_use:
            if self._db:
                self._db.close()
                self._db = None


_connections: WeakValueDictionary[int, KeptConnection] = WeakValueDictionary()
_listing = threading.Lock()
_held_over_fork = ExitStack()


def refuse_if_inherited(path: Path) -> None:
    """Call this before opening the file."""
    # Not under `_listing`, which a fork may hold while it waits for the caller. `valuerefs` is atomic.
    connections = [reference() for reference in _connections.valuerefs()]
    if any(each and each.path == path and each.is_inherited for each in connections):
        raise ConfigError(
            f"This process was forked without Python's hooks while its parent had {path} open, so what it "
            "wrote there could be lost. Load the app after the fork, as uWSGI's lazy-apps does, or make no "
            "call before the fork, or close the client that made it."
        )


def _before_fork() -> None:
    _held_over_fork.enter_context(_listing)
    for connection in list(_connections.values()):
        if connection.is_inherited:
            continue
        _held_over_fork.enter_context(connection.in_use)
        connection.close()


def _after_fork() -> None:
    _held_over_fork.pop_all().close()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)
