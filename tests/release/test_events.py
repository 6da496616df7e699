"""The types in `log/events.py` say what is really stored: today, and by the released formats."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from perdure import EventKind
from perdure.fabric.log.events import TYPES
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


def test_the_pinned_events_have_the_fields_of_their_types(tmp_path):
    pinned = Path(__file__).with_name("format_1") / "sqlite.db"
    with closing(sqlite3.connect(shutil.copyfile(pinned, tmp_path / "copy.db"))) as db:
        for kind, encoded in db.execute("SELECT kind, data FROM events"):
            check(kind, encoded)
