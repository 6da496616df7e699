"""Sealing a SQL database's rows with the newest key, a page to a transaction, while workers go on.

A row says by its own mark whether it is done, so there is no progress to lose in a crash.
"""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol, TypeVar

from perdure.infrastructure.encryption import places, records
from perdure.infrastructure.encryption.cipher import Damaged, Place
from perdure.infrastructure.encryption.keys import Keys
from perdure.infrastructure.storage.links import TAG
from perdure.infrastructure.storage.sealing import MARK_LENGTH, NOT_KEYRING
from perdure.kernel.storage.graph import Edge
from perdure.kernel.storage.history import Entry
from perdure.kernel.storage.search import Namespace, Passage

T = TypeVar("T")
Row = dict[str, Any]


class Sql(Protocol):
    """A connection of its own to a backend's tables. Parameters are written $1, $2 and so on."""

    @property
    def locking(self) -> str:
        """What makes a SELECT keep its rows from changing until the transaction ends."""

    @property
    def postings(self) -> str:
        """The table `postings`, written so that one passage's rows are found by their index."""

    async def primary_key(self, table: str) -> list[str]:
        """The columns of the table's primary key, in the order of its index."""

    async def rows(self, sql: str, *values: Any) -> Sequence[Any]: ...

    async def each(self, sql: str, values: Sequence[Sequence[Any]]) -> None: ...

    async def atomically(self, work: Callable[[], Awaitable[T]]) -> T:
        """Do the work in a transaction, and again if that loses a race."""

    async def scrub(self) -> None:
        """Drop the database's own copies of the old rows, as far as it can be done while it is in use."""


def _bytes(keys: Keys, row: Row, column: str, place: Place) -> bytes | None:
    if row[column] is None:
        return None
    return keys.writer(row["tenant"]).seal(keys.open(row["tenant"], row[column], place), place)


def _text(keys: Keys, row: Row, column: str, place: Place) -> str:
    return keys.writer(row["tenant"]).seal_text(keys.open_text(row["tenant"], row[column], place), place)


def _run(keys: Keys, row: Row) -> Row:
    return {"reason": _text(keys, row, "reason", places.reason(row["id"]))}


def _tag(keys: Keys, row: Row) -> Row:
    return {"name": _text(keys, row, "name", places.tag())}


def _event(keys: Keys, row: Row) -> Row:
    stored = Entry(row["seq"], row["kind"], 0, row["data"], link=row["link"])
    entry = records.open_entry(keys, row["tenant"], row["run_id"], stored)
    sealed = records.seal_entry(keys.writer(row["tenant"]), row["run_id"], entry)
    return {"data": sealed.data, "link": sealed.link}


def _message(keys: Keys, row: Row) -> Row:
    return {"data": _bytes(keys, row, "data", places.message(row["run_id"], row["id"], row["subject"]))}


def _request(keys: Keys, row: Row) -> Row:
    return {
        "data": _bytes(keys, row, "data", places.request(row["id"])),
        "outcome": _bytes(keys, row, "outcome", places.outcome(row["id"])),
    }


def _blob(keys: Keys, row: Row) -> Row:
    key_place = places.blob_key(row["run_id"])
    place = places.blob(row["run_id"], keys.open_text(row["tenant"], row["key"], key_place))
    return {"key": _text(keys, row, "key", key_place), "data": _bytes(keys, row, "data", place)}


def _slip(keys: Keys, row: Row) -> Row:
    return {"data": _bytes(keys, row, "data", places.slip(row["shelf"], row["key"]))}


def _task(keys: Keys, row: Row) -> Row:
    return {"title": _text(keys, row, "title", places.title(row["agent"], row["thread"]))}


def resealed_edge(keys: Keys, tenant: str, scope: str, edge: Edge) -> Edge:
    return records.seal_edge(keys.writer(tenant), scope, records.open_edge(keys, tenant, scope, edge))


def _edge(keys: Keys, row: Row) -> Row:
    stored = Edge(row["subject"], row["relation"], row["object"])
    return asdict(resealed_edge(keys, row["tenant"], row["scope"], stored))


def _passage(keys: Keys, row: Row) -> Row:
    space = Namespace(row["tenant"], row["space"])
    stored = Passage(row["id"], row["text"], json.loads(row["metadata"]), row["source"], row["version"])
    new = records.seal_passage(keys.writer(space.tenant), space, records.open_passage(keys, space, stored))
    metadata = json.dumps(new.metadata)
    return {
        "id": new.id,
        "text": new.text,
        "metadata": metadata,
        "source": new.source,
        "version": new.version,
    }


def _vector(keys: Keys, row: Row) -> Row:
    space = Namespace(row["tenant"], row["space"])
    metadata = records.open_metadata(keys, space, json.loads(row["metadata"]))
    return {
        "id": _text(keys, row, "id", places.passage_id(space.name)),
        "metadata": json.dumps(records.seal_metadata(keys.writer(space.tenant), space, metadata)),
    }


@dataclass(frozen=True)
class Table:
    """How to seal one table's rows again."""

    name: str
    columns: str
    """The columns that `reseal` reads, beside the primary key."""
    marked: str
    """The column whose mark shows that the row is done."""
    reseal: Callable[[Keys, Row], Row]
    only: str = "true"
    page: int = 200
    """Few enough rows that a worker hardly notices their locks."""


TABLES = (
    Table("runs", "reason", "reason", _run, only="reason <> ''"),
    Table("run_links", "", "name", _tag, only=f"kind = '{TAG}'"),
    Table("events", "kind data link", "data", _event),
    Table("inbox", "run_id subject data", "data", _message, page=50),
    # An outcome is written after its request's data, so it never has an older mark.
    Table("requests", "data outcome", "data", _request, page=50),
    Table("blobs", "data", "key", _blob, page=4),  # each may have 32 MiB
    Table("slips", "data", "data", _slip, only=NOT_KEYRING, page=50),
    Table("tasks", "title", "title", _task),
    Table("edges", "", "relation", _edge),
    Table("passages", "text metadata source version", "id", _passage, page=20),
    Table("vectors", "metadata", "id", _vector),
)
"""Tables with larger rows have smaller pages.

`postings` is not listed, as its rows move with their passage.
"""

_BYTES = "data"


@dataclass
class Tally:
    sealed: int = 0
    damaged: int = 0


def _parameters(first: int, count: int) -> str:
    return ", ".join(f"${number}" for number in range(first, first + count))


async def reseal(sql: Sql, table: Table, keys: Keys, confirm: Callable[[], Awaitable[Keys]]) -> Tally:
    """Seal all of a table's rows with the newest key.

    `confirm` gives the keys as they are now, and raises if their mark is no longer that of `keys`.
    """
    key = await sql.primary_key(table.name)
    tally = Tally()
    columns = [*key, *table.columns.split()]
    order = ", ".join(key)
    mark = keys.mark.encode() if table.marked == _BYTES else keys.mark
    after: list[Any] = []

    async def page() -> tuple[list[Row], int]:
        follows = f"({order}) > ({_parameters(2, len(key))})" if after else "true"
        found = await sql.rows(
            f"""SELECT {", ".join(columns)} FROM {table.name}
            WHERE substr({table.marked}, 1, {MARK_LENGTH}) <> $1 AND {table.only} AND {follows}
            ORDER BY {order} LIMIT {table.page} {sql.locking}""",
            mark,
            *after,
        )
        rows = [dict(zip(columns, each, strict=True)) for each in found]
        return rows, await _rewrite(sql, await confirm(), table, key, rows)

    while True:
        began = time.monotonic()
        rows, sealed = await sql.atomically(page)
        tally.sealed += sealed
        tally.damaged += len(rows) - sealed
        if len(rows) < table.page:
            return tally
        after = [rows[-1][column] for column in key]
        await asyncio.sleep(time.monotonic() - began)  # half of the time is left to the workers


async def _rewrite(sql: Sql, keys: Keys, table: Table, key: list[str], rows: Sequence[Row]) -> int:
    """Seal one page of rows, and return how many. Damaged rows are left as they are."""
    changes: list[tuple[Row, Row]] = []
    for row in rows:
        try:
            new = table.reseal(keys, row)
            if table.name == "passages":
                await _move_postings(sql, keys, row, new["id"])
        except Damaged:
            continue
        changes.append((row, new))
    if not changes:
        return 0
    changed = list(changes[0][1])
    old_keys = [[row[column] for column in key] for row, _ in changes]
    is_row = f"({', '.join(key)}) = ({_parameters(1, len(key))})"
    values = {column: f"${number}" for number, column in enumerate(changed, len(key) + 1)}
    update = f"UPDATE {table.name} SET {', '.join(map(' = '.join, values.items()))} WHERE {is_row}"
    moves = bool(values.keys() & set(key))
    if moves:
        # A worker may have stored it anew under its new name. That one stays, and this one goes.
        new_key = ", ".join(values.get(column, f"${number}") for number, column in enumerate(key, 1))
        update += f" AND NOT EXISTS (SELECT 1 FROM {table.name} WHERE ({', '.join(key)}) = ({new_key}))"
    await sql.each(update, [[*old, *new.values()] for old, (_, new) in zip(old_keys, changes, strict=True)])
    if moves:
        await sql.each(f"DELETE FROM {table.name} WHERE {is_row}", old_keys)
    return len(changes)


async def _move_postings(sql: Sql, keys: Keys, passage: Row, new_id: str) -> None:
    tenant = passage["tenant"]
    space = passage["space"]
    id = passage["id"]
    where = "WHERE tenant = $1 AND space = $2 AND id = $3"
    place = places.term(space)
    if await sql.rows(f"SELECT 1 FROM passages {where}", tenant, space, new_id):
        await sql.rows(f"DELETE FROM {sql.postings} {where}", tenant, space, id)
        return
    moves = []
    for (term,) in await sql.rows(f"SELECT term FROM {sql.postings} {where}", tenant, space, id):
        sealed = keys.writer(tenant).seal_text(keys.open_text(tenant, term, place), place)
        moves.append((tenant, space, id, term, new_id, sealed))
    # Not an insert, which a DELETE that is under way would miss.
    await sql.each(f"UPDATE postings SET id = $5, term = $6 {where} AND term = $4", moves)
