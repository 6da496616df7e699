"""`Register`."""

import asyncio
import time
from dataclasses import replace
from typing import cast
from unittest import SkipTest

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.register import Slip, Timekeeping
from perdure.testing.conformance.driver import (
    ALL,
    NOW,
)
from perdure.testing.conformance.names import BYTES, NAMES

PLACE = "tenant", "shelf", "key"
FIRST = Slip(*PLACE, "first", b"1", NOW)
SECOND = Slip(*PLACE, "second", b"2")


def _timekeeping(backend: Backend) -> Timekeeping:
    if getattr(backend.register, "now", None) is None:
        raise SkipTest("This register does not tell the time.")
    return cast(Timekeeping, backend.register)


class RegisterChecks:
    async def test_the_time_is_in_seconds_since_1970(self, backend: Backend) -> None:
        # An hour allows for a server whose clock differs from this machine's.
        assert abs(await _timekeeping(backend).now() - time.time()) < 3600

    async def test_upcoming_slips_come_in_pages_by_time_and_place(self, backend: Backend) -> None:
        register = _timekeeping(backend)
        places = [(NOW, "z", "a"), (NOW + 1, "Z", "b"), (NOW + 1, "a", "a"), (NOW + 1, "a", "b")]
        slips = [Slip(tenant, "shelf", key, "stamp", b"1", due) for due, tenant, key in places]
        for slip in [SECOND, *reversed(slips)]:
            await backend.register.put(slip, None)
        assert list(await register.upcoming((NOW, "", "", ""), 3)) == slips[:3]
        assert list(await register.upcoming((NOW + 1, "a", "shelf", "a"), ALL)) == slips[3:]

    async def test_a_slip_is_kept_as_it_is_and_only_in_its_place(self, backend: Backend) -> None:
        for key, data in zip(NAMES, BYTES, strict=False):
            slip = replace(FIRST, key=key, data=data)
            assert await backend.register.put(slip, None)
            assert await backend.register.get("tenant", "shelf", key) == slip
            for tenant, shelf in [("stranger", "shelf"), ("tenant", "other")]:
                assert await backend.register.get(tenant, shelf, key) is None
                assert not await backend.register.find(tenant, shelf, "", ALL)
                assert not await backend.register.remove(tenant, shelf, key, None)

    async def test_slips_are_paged_by_key(self, backend: Backend) -> None:
        for key in NAMES:
            await backend.register.put(replace(FIRST, key=key), None)
        slips = [replace(FIRST, key=key) for key in sorted(NAMES)]
        assert list(await backend.register.find("tenant", "shelf", "", ALL)) == slips
        assert list(await backend.register.find("tenant", "shelf", slips[2].key, 4)) == slips[3:7]

    async def test_due_slips_go_by_time_tenant_shelf_and_key(self, backend: Backend) -> None:
        due = [Slip("z", "z", "z", "stamp", b"", 0.0)]
        due += [
            Slip(tenant, shelf, key, "stamp", b"", NOW) for tenant in "Ba" for shelf in "Ba" for key in "Ba"
        ]
        for slip in [SECOND, replace(FIRST, key="later", due=NOW + 1), *reversed(due)]:
            await backend.register.put(slip, None)
        assert list(await backend.register.due(NOW, ALL)) == due
        assert list(await backend.register.due(NOW, 3)) == due[:3]
        await backend.register.put(replace(due[0], stamp="new", due=None), "stamp")
        await backend.register.remove("B", "B", "B", None)
        assert list(await backend.register.due(NOW, ALL)) == due[2:]

    async def test_a_slip_replaces_only_the_stamp_that_it_names(self, backend: Backend) -> None:
        assert not await backend.register.put(FIRST, "absent")
        assert await backend.register.get(*PLACE) is None
        assert await backend.register.put(FIRST, None)
        assert not await backend.register.put(SECOND, None)
        assert not await backend.register.put(SECOND, "other")
        assert await backend.register.get(*PLACE) == FIRST
        assert await backend.register.put(SECOND, "first")
        assert await backend.register.get(*PLACE) == SECOND

    async def test_a_resent_slip_is_harmless_even_beside_the_original(self, backend: Backend) -> None:
        for slip, replacing in [(FIRST, None), (SECOND, "first")]:
            assert all(await asyncio.gather(*(backend.register.put(slip, replacing) for _ in range(8))))
        assert not await backend.register.put(FIRST, None)
        assert await backend.register.get(*PLACE) == SECOND

    async def test_a_slip_is_removed_by_its_stamp_or_by_none(self, backend: Backend) -> None:
        for stamp in ("first", None):
            await backend.register.put(FIRST, None)
            assert not await backend.register.remove(*PLACE, "other")
            removals = await asyncio.gather(*(backend.register.remove(*PLACE, stamp) for _ in range(4)))
            assert sum(removals) == 1
            assert await backend.register.get(*PLACE) is None

    async def test_one_of_racing_slips_is_stored(self, backend: Backend) -> None:
        stamp = None
        for round in range(10):
            slips = [replace(FIRST, stamp=f"{round} {n}") for n in range(8)]
            stored = await asyncio.gather(*(backend.register.put(slip, stamp) for slip in slips))
            assert sum(stored) == 1
            winner = slips[stored.index(True)]
            assert await backend.register.get(*PLACE) == winner
            stamp = winner.stamp

    async def test_a_slip_is_replaced_or_removed_but_not_both(self, backend: Backend) -> None:
        for _ in range(10):
            await backend.register.put(FIRST, None)
            put, removed = await asyncio.gather(
                backend.register.put(SECOND, "first"), backend.register.remove(*PLACE, "first")
            )
            assert put != removed
            assert await backend.register.remove(*PLACE, None) == put
