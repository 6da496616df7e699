"""The shop's books. They stand for the outside world, and know nothing of Perdure."""

import sqlite3
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple


class Entry(NamedTuple):
    number: int
    kind: str
    order_id: str
    cents: int
    reference: str


@dataclass(frozen=True)
class Ledger:
    """Nothing here refuses a duplicate, so a refund that ran twice would show twice."""

    path: str

    def create(self) -> None:
        self._execute("CREATE TABLE entries (number INTEGER PRIMARY KEY, kind, order_id, cents, reference)")

    def add(self, kind: str, order_id: str, cents: int, reference: str) -> Entry:
        self._execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)", kind, order_id, cents, reference)
        return [entry for entry in self.entries() if entry.reference == reference][-1]

    def entries(self, kind: str | None = None) -> list[Entry]:
        entries = [Entry(*row) for row in self._execute("SELECT * FROM entries ORDER BY number")]
        return [entry for entry in entries if kind in (None, entry.kind)]

    def _execute(self, sql: str, *parameters: Any) -> list[Any]:
        with closing(sqlite3.connect(self.path, isolation_level=None)) as books:
            return books.execute(sql, parameters).fetchall()


def dollars(cents: int) -> str:
    return f"{'-' if cents < 0 else ''}${abs(cents) / 100:,.2f}"
