"""The newest pinned format's databases hold every kind of event, and something in every column."""

import sqlite3
from contextlib import closing

import asyncpg
import pytest

from perdure import EventKind
from tests.release import pinned

NEWEST = pinned.FORMATS[-1]

ABSENT = {
    "output.partial": "It is streamed, and never stored.",
    "tool.progress": "It is streamed, and never stored.",
    "text.delta": "It is streamed, and never stored.",
    "text.reset": "It is streamed, and never stored.",
}
"""Each with its reason. Released databases are never made again, so a later kind is listed here."""

_OF_KNOWLEDGE = (
    "Only `Knowledge` fills it, for a folder's absolute path, and it makes its index anew if need be."
)
EMPTY = {"passages.source": _OF_KNOWLEDGE, "passages.version": _OF_KNOWLEDGE}
"""The columns that may hold nothing. Each has its reason."""

EMPTY_IF_SEALED = {"events.link": "It is sealed together with the event's data."}

_COLUMNS = "SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = 'perdure'"


@pytest.mark.parametrize("file", ["plain.db.gz", "sealed.db.gz"])
def test_a_sqlite_database_holds_every_kind_and_column(file, tmp_path):
    with closing(sqlite3.connect(pinned.sqlite_copy(NEWEST / file, tmp_path))) as db:
        check_kinds(db.execute("SELECT kind FROM events"))
        columns = db.execute(
            "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
        )
        check_columns(file, {each: db.execute(first_value(*each)).fetchone() for each in columns.fetchall()})


@pytest.mark.slow
@pytest.mark.parametrize("file", ["plain.sql.gz", "sealed.sql.gz"])
async def test_a_postgres_dump_holds_every_kind_and_column(file, postgres_url):
    async with pinned.postgres_copy(NEWEST / file, postgres_url) as url:
        db = await asyncpg.connect(url, server_settings={"search_path": "perdure"})
        try:
            check_kinds(await db.fetch("SELECT kind FROM events"))
            check_columns(
                file, {(*each,): await db.fetchrow(first_value(*each)) for each in await db.fetch(_COLUMNS)}
            )
        finally:
            await db.close()


def first_value(table, column):
    """A query for a value that is not a blank."""
    blanks = r"'', '0', '0.0', 'false', '{}', '\x'"
    return f'SELECT 1 FROM {table} WHERE CAST("{column}" AS text) NOT IN ({blanks})'


def check_kinds(rows):
    missing = {kind.value for kind in EventKind} - {kind for (kind,) in rows}
    assert missing == ABSENT.keys(), "Add a run that stores the kind, or list it in ABSENT with the reason."


def check_columns(file, values):
    """Every column of an empty table is blank, so this finds those too."""
    blank = {f"{table}.{column}" for (table, column), value in values.items() if not value}
    excused = EMPTY | (EMPTY_IF_SEALED if file.startswith("sealed") else {})
    assert blank <= excused.keys(), "Add a run that fills the column, or list it in EMPTY with the reason."
