"""A sealed value opens only unchanged, for its own tenant and place."""

import sqlite3
import time
from contextlib import closing

import pytest

from perdure import Conflict
from perdure.infrastructure.encryption.cipher import Damaged
from perdure.infrastructure.encryption.keys import Keys
from tests.encryption.conftest import NEW, OLD, only

PLACE = "event", "run", "1"


def test_a_value_opens_only_whole_and_for_its_tenant_and_place():
    keys = Keys.first().settled()
    cipher = keys.writer("tenant")
    for text in ["", "plain", "\0\ud800\x80\0", "é" * 8, keys.mark]:
        data = text.encode(errors="surrogatepass")
        for value, sealed, open in [
            (data, cipher.seal(data, PLACE), keys.open),
            (text, cipher.seal_text(text, PLACE), keys.open_text),
        ]:
            assert open("tenant", sealed, PLACE) == value
            for wrong in [
                ("stranger", sealed, PLACE),
                ("tenant", sealed, ("event", "run", "2")),
                ("tenant", sealed[:-4], PLACE),
                ("tenant", sealed[:12], PLACE),
                ("tenant", value, PLACE),
            ]:
                with pytest.raises(Damaged):
                    open(*wrong)


def test_a_digest_is_the_same_only_for_one_value_place_tenant_and_key():
    keys = Keys.first()
    digests = [
        keys.writer("tenant").digest(b"value", PLACE),
        keys.writer("tenant").digest(b"other", PLACE),
        keys.writer("tenant").digest(b"value", ("elsewhere",)),
        keys.writer("stranger").digest(b"value", PLACE),
        keys.rotated().writer("tenant").digest(b"value", PLACE),
    ]
    assert len({each[len(keys.mark) :] for each in digests}) == 5
    assert keys.settled().writer("tenant").digest(b"value", PLACE) == digests[0]


@only("sqlite")
async def test_moved_and_forged_rows_are_found_and_rekey_does_not_launder_them(site):
    async with site.connect(OLD) as rt:
        for id in ("moved", "forged", "sound"):
            await rt.run("marker_echo", id, id=id)
        await rt.run("marker_echo", "x" * 70_000, id="large")
    with closing(sqlite3.connect(site.url.removeprefix("sqlite:///"))) as db, db:
        first = "UPDATE events SET data = {} WHERE run_id = ? AND seq = 1"
        db.execute(first.format("(SELECT data FROM events WHERE run_id = 'sound' AND seq = 1)"), ["moved"])
        db.execute(first.format("?"), [b'{"input":"forged"}', "forged"])
        db.execute("UPDATE blobs SET data = substr(data, 1, 100) WHERE rowid = 1")

    done = await site.rekey(f"{NEW},{OLD}")
    assert {name: tally.damaged for name, tally in done.items() if tally.damaged} == {"events": 2, "blobs": 1}
    async with site.client(NEW) as rt:
        found = {(each.run_id, each.problem) for each in (await rt.verify()).findings}
        assert found == {("moved", "edited"), ("forged", "edited"), ("large", "blob")}
        with pytest.raises(Conflict, match="Event 1 of run forged is damaged"):
            await rt.history("marker_echo", (await rt.runs())[2].thread)


def test_each_hour_has_a_key_of_its_own_and_earlier_values_still_open(monkeypatch):
    keys, now = Keys.first(), time.time()
    earlier = keys.writer("tenant").seal(b"value", PLACE)
    monkeypatch.setattr(time, "time", lambda: now + 7200)
    later = keys.writer("tenant").seal(b"value", PLACE)
    assert earlier[:14] != later[:14]
    assert [keys.open("tenant", each, PLACE) for each in (earlier, later)] == [b"value"] * 2
