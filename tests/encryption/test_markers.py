"""With a key, a marker in every kind of content is in no dump, file, Redis key or notification."""

import secrets

import pytest

import perdure
from perdure.infrastructure.in_memory import InMemoryBackend
from tests.encryption.conftest import ALICE, MARKER, NEW, OLD, only
from tests.support import markers
from tests.support.waiting import eventually


@only("sqlite", "postgres", "redis")
async def test_a_database_that_began_sealed_shows_no_content(site):
    async with markers.overheard(site.database) as heard, site.connect(OLD) as rt:
        await markers.plant(rt, MARKER, ALICE)
        await markers.check_readable(rt, MARKER, ALICE)
        assert (await rt.verify()).ok
        assert await site.leaks() == []
    assert bool(heard) is site.url.startswith("postgres")
    assert markers.holding(dict(enumerate(heard)), MARKER) == []


@pytest.mark.slow
async def test_rekey_seals_what_was_stored_in_the_clear_and_then_changes_the_key(site):
    site.settings["artifacts"] = site.folder / "artifacts"
    marker = "zq" + secrets.token_hex(8) + "x"  # Redis is shared with other tests
    async with site.connect(None) as rt:
        await markers.plant(rt, marker, ALICE)
    clear = " ".join(await site.leaks(marker))
    assert "file artifacts/" in clear
    if "redis" in site.database:
        tables = "runs events inbox requests blobs slips tasks edges passages postings vectors".split()  # noqa: SIM905
        assert [each for each in ["redis perdure:", *tables] if each not in clear] == []

    for key in (OLD, f"{NEW},{OLD}"):
        async with site.connect(key) as rt:
            await markers.check_readable(rt, marker, ALICE)
            done = await site.rekey(key)
            assert all(tally.sealed and not tally.damaged for tally in done.values()), done
            assert await site.leaks(marker) == []
            await markers.check_readable(rt, marker, ALICE)
    assert not any(tally.sealed for tally in (await site.rekey(NEW)).values())

    async with site.connect(NEW) as rt:
        await markers.check_readable(rt, marker, ALICE)
        assert (await rt.verify()).ok
        [approval] = await rt.requests(run_id="alice-waiting")
        await rt.approve(approval.id)
        [question] = await eventually(lambda: rt.requests(run_id="alice-waiting"))
        await rt.answer(question.id, marker)
        assert await (await rt.get("alice-waiting")).result() == [marker] * 4
    assert await site.leaks(marker) == []


def contents(thing, seen):
    """Every string and byte string that a backend in memory holds."""
    if isinstance(thing, str | bytes):
        yield thing.encode(errors="replace") if isinstance(thing, str) else thing
    elif id(thing) not in seen and not isinstance(thing, type):
        seen[id(thing)] = thing
        if isinstance(thing, dict | list | tuple | set):
            parts = [*thing.items()] if isinstance(thing, dict) else thing
        elif type(thing).__module__.startswith("perdure"):
            parts = [getattr(thing, name) for name in getattr(thing, "__slots__", None) or vars(thing)]
        else:
            parts = []
        for part in parts:
            yield from contents(part, seen)


async def test_a_backend_in_memory_holds_no_content():
    for key in (None, OLD):
        backend, settings = InMemoryBackend(), {**markers.SETTINGS, "encryption_key": key}
        async with perdure.connect(backend, agents=markers.agents(), settings=settings) as rt:
            await markers.plant(rt, MARKER, ALICE)
            await markers.check_readable(rt, MARKER, ALICE)
        held = b" ".join(contents([backend, *(opener() for opener in backend.stores.values())], {}))
        assert bool(markers.holding({"memory": held}, MARKER)) is (key is None)
