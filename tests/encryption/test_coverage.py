"""Whatever the kernel or the schema gains fails here, until somebody has decided whether it is content.

To seal it, see `records.py`, `backend.py` and `rows.py` in perdure/infrastructure/encryption. If it is to
stay readable, it must be one of the things that docs/how-to/encryption.md lists.
"""

import inspect
import sqlite3
from contextlib import closing
from dataclasses import fields, is_dataclass
from importlib import import_module
from pkgutil import iter_modules
from typing import get_type_hints

import pytest

from perdure import kernel
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.encryption import rows, stores
from perdure.infrastructure.in_memory import InMemoryBackend
from perdure.infrastructure.serving_factory import open_backend
from perdure.infrastructure.wiring import encryption
from perdure.testing.conformance.blobs import BlobStoreChecks
from perdure.testing.conformance.graph import GraphStoreChecks
from perdure.testing.conformance.history import HistoryChecks
from perdure.testing.conformance.inbox import InboxChecks
from perdure.testing.conformance.log import LogChecks
from perdure.testing.conformance.register import RegisterChecks
from perdure.testing.conformance.requests import RequestBookChecks
from perdure.testing.conformance.search import SearchChecks
from perdure.testing.conformance.tasks import TaskStoreChecks
from tests.encryption.conftest import OLD

RECORDS = {
    "Commit": "id tenant run_id *start *events charge consume *open *close *next *deliver max_children "
    "overlooked notices *shared",
    "Overlooked": "prefix but",
    "NewRun": "lineage agent thread *first *attribution",
    "Attribution": "caller others budgets *tags",
    "Settlement": "request_id *outcome",
    "Transition": "*reason passed_by code",
    "Entry": "kind *data *link",
    "HistoryEntry": "run_id *entry",
    "Message": "id run_id subject *data",
    "RunRecord": "tenant id agent thread lineage *reason worker last_commit caller passed_by code",
    "RequestRecord": "id lineage to *data *outcome",
    "WorkerRecord": "id agents",
    "Claim": "worker agents after_tenant families",
    "Lease": "*run *only",
    "Slip": "tenant shelf key stamp *data",
    "Notice": "tenant run_id id audience agent kind code",
    "Headcount": "agent code",
    "Total": "name agent label",
    "Backlog": "agent thread run_id prefixes",
    "Charge": "key backlog",
    "Hint": "tenant run_id root *delta",
    "TextDelta": "*take *text",
    "Edge": "*subject *relation *object",
    "Namespace": "tenant name",
    "Passage": "*id *text *metadata *source *version *terms",
    "Vector": "*id *metadata",
    "Match": "*id",
    "Task": "*title",
    "Keyring": "mark key_id *data",
}
"""The fields that can hold text or bytes. Those with a star are sealed."""

COLUMNS = {
    "runs": "tenant id agent thread lineage status *reason worker last_commit caller passed_by code",
    "run_links": "tenant run_id kind *name",
    "events": "tenant run_id kind *data *link",
    "inbox": "tenant agent thread id run_id subject *data",
    "requests": "tenant id lineage kind addressee *data *outcome",
    "blobs": "tenant run_id *key *data",
    "tombstones": "tenant digest",
    "follows": "tenant topic agent thread",
    "slips": "tenant shelf key stamp *data",
    "passages": "tenant space *id *source *version model *metadata *text",
    "postings": "tenant space *term *id",
    "vectors": "tenant space *id model *metadata embedding",
    "notices": "tenant run_id id audience agent kind code",
    "totals": "name agent label",
    "counters": "tenant key",
    "edges": "tenant scope *subject *relation *object",
    "tasks": "tenant agent thread run_id key *title status",
    "workers": "id agents",
}

FORWARDED = {
    "follows": "follow unfollow followers",
    "outbox": "due update expire",
    "failures": "count",
    "census": "count oldest_request add totals",
    "meter": "add read length",
}
"""The members of a backend that are not wrapped, with their methods."""


def names(listing):
    return {name: set(words.replace("*", "").split()) for name, words in listing.items()}


def holds_text(annotation):
    if is_dataclass(annotation):
        return any(map(holds_text, get_type_hints(annotation).values()))
    return annotation in (str, bytes) or any(map(holds_text, getattr(annotation, "__args__", ())))


def test_every_field_that_can_hold_text_is_sealed_or_known_to_be_readable():
    stored = [f"runtime.{each.name}" for each in iter_modules(kernel.runtime.__path__)]
    stored += [f"storage.{each.name}" for each in iter_modules(kernel.storage.__path__)]
    stored += ["messaging.hints", "messaging.message"]
    found = {}
    for name in set(stored) - {"runtime.telemetry", "storage.codec"}:
        module = import_module(f"perdure.kernel.{name}")
        for record in vars(module).values():
            if is_dataclass(record) and record.__module__ == module.__name__ and holds_text(record):
                found[record.__name__] = {each.name for each in fields(record) if holds_text(each.type)}
    assert found == names(RECORDS)


async def test_every_column_that_can_hold_text_is_rekeyed_or_known_to_be_readable(tmp_path):
    async with open_backend(f"sqlite:///{tmp_path}/new.db"):
        pass
    with closing(sqlite3.connect(tmp_path / "new.db")) as db:
        columns = db.execute(
            """SELECT t.name, group_concat(c.name, ' ') FROM sqlite_master t, pragma_table_info(t.name) c
            WHERE t.type = 'table' AND c.type IN ('TEXT', 'BLOB') GROUP BY t.name"""
        )
        assert names(dict(columns)) == names(COLUMNS)
    rekeyed = {table.name for table in rows.TABLES} | {"postings"}
    assert {name for name, listing in COLUMNS.items() if "*" in listing} == rekeyed


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.fixture
async def backend():
    return (await encryption.encrypted(InMemoryBackend(), Settings(encryption_key=OLD)))[0]


async def test_every_member_of_a_backend_is_wrapped_or_known_to_carry_no_content(backend):
    inner = backend._inner
    assert public(inner) - public(backend) - {"files"} == {"sealing"}
    forwarded = {}
    for name in public(inner) - {"sealing", "files", "stores", "notifier"}:
        theirs, ours = getattr(inner, name), getattr(backend, name)
        if ours is theirs:
            forwarded[name] = public(theirs)
        elif not inspect.ismethod(theirs):
            assert public(theirs) <= public(ours), name
    assert forwarded == names(FORWARDED)
    for kind in inner.stores:
        assert public(kind) <= public(stores.WRAPPERS[kind])


class TestSealedBackend(
    *(LogChecks, InboxChecks, HistoryChecks, RequestBookChecks, BlobStoreChecks, RegisterChecks),
    *(GraphStoreChecks, TaskStoreChecks, SearchChecks),
):
    """What goes in sealed comes out as the contract says."""

    @pytest.fixture
    async def backend(self, backend, monkeypatch):
        # These checks claim runs with no heartbeat, which is how a worker shows its key.
        monkeypatch.setattr(backend._inner.sealing, "admit_worker", lambda *_: None)
        return backend
