"""The newest pinned format's databases hold every kind of event."""

import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from perdure import EventKind

NEWEST = max(Path(__file__).parent.glob("format_*"), key=lambda path: int(path.name.partition("_")[2]))

ABSENT = {
    "child.resuming": "It came with format 2, which is not pinned until its release.",
    "run.ending": "It came with format 2, which is not pinned until its release.",
    "run.isolated": "It came with format 2, which is not pinned until its release.",
    "run.rewound": "It came with format 2, which is not pinned until its release.",
    "child.messaging": "It came with format 2, which is not pinned until its release.",
    "topic.publishing": "It came with format 2, which is not pinned until its release.",
    "output.partial": "It is streamed, and never stored.",
    "tool.progress": "It is streamed, and never stored.",
    "text.delta": "It is streamed, and never stored.",
    "text.reset": "It is streamed, and never stored.",
}
"""Each with its reason. Released databases are never made again, so a later kind is listed here."""


def test_the_sqlite_database_holds_every_kind(tmp_path):
    with closing(sqlite3.connect(shutil.copyfile(NEWEST / "sqlite.db", tmp_path / "copy.db"))) as db:
        check({kind for (kind,) in db.execute("SELECT kind FROM events")})


def test_the_postgres_dump_holds_every_kind():
    dump = (NEWEST / "postgres.sql").read_text("utf-8")
    check(set(re.findall(r"^INSERT INTO perdure\.events .*?'\d+', '([a-z_]+\.[a-z_]+)'", dump, re.MULTILINE)))


def check(stored):
    missing = {kind.value for kind in EventKind} - stored
    assert missing == ABSENT.keys(), "Add a run that stores the kind, or list it in ABSENT with the reason."
