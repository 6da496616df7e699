"""The types in `log/events.py` say what is really stored: today, and by the released formats."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from perdure import EventKind
from perdure.fabric.log.events import TYPES
from tests.release import pinned
from tests.simulation.world import simulate


def check(kind, encoded):
    data, fields = json.loads(encoded), TYPES[kind].fields
    if "blob" not in data:
        assert fields.__required_keys__ <= data.keys() <= fields.__annotations__.keys(), (kind, data)


def test_every_stored_kind_has_a_type():
    assert set(TYPES) == {kind.value for kind in EventKind} - {
        "text.delta",
        "text.reset",
        "tool.progress",
        "output.partial",
    }


def test_the_simulations_events_have_the_fields_of_their_types():
    for seed in range(20):
        for log in simulate(seed).tables.logs.values():
            for entry in log:
                check(entry.kind, entry.data)


@pytest.mark.parametrize("file", ["format_1/sqlite.db", "format_2/plain.db.gz"])
def test_the_pinned_events_have_the_fields_of_their_types(file, tmp_path):
    with closing(sqlite3.connect(pinned.sqlite_copy(Path(__file__).parent / file, tmp_path))) as db:
        for kind, encoded in db.execute("SELECT kind, data FROM events"):
            check(kind, encoded)
