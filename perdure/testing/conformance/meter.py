"""`Meter`."""

import asyncio
from dataclasses import replace

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.runtime.meter import Backlog, Charge, Excess
from perdure.testing.conformance.driver import AGENT, ALL, END, NOW, Driver, message
from perdure.testing.conformance.names import NAMES

LATER = NOW + 60


class MeterChecks:
    async def test_counters_add_up_apart_by_tenant_and_key(self, backend: Backend) -> None:
        charges = [Charge(key, n + 0.25, LATER) for n, key in enumerate(NAMES)]
        for _ in range(2):
            assert await backend.meter.add("tenant", charges, NOW) is None
        assert list(await backend.meter.read("tenant", NAMES, NOW)) == [2 * each.amount for each in charges]
        assert not any(await backend.meter.read("stranger", NAMES, NOW))

    async def test_charges_apply_together_or_not_at_all(self, backend: Backend) -> None:
        assert await backend.meter.add("tenant", [Charge("b", 2, LATER, 2)], NOW) is None
        charges = [Charge("a", 1, LATER), Charge("b", 1, LATER + 5, 2), Charge("c", 1, LATER, 0)]
        assert await backend.meter.add("tenant", charges, NOW) == Excess(1, LATER)
        assert list(await backend.meter.read("tenant", ["a", "b", "c"], NOW)) == [0, 2, 0]

    async def test_a_counter_begins_again_once_expired_or_emptied(self, backend: Backend) -> None:
        for amount, now, total in [
            (2, NOW, 2),
            (1, LATER - 1, 3),
            (1, LATER, 1),
            (-5, LATER, 0),
            (1, LATER, 1),
        ]:
            await backend.meter.add("tenant", [Charge("key", amount, now + 60)], now)
            assert list(await backend.meter.read("tenant", ["key"], now)) == [total]
        assert list(await backend.meter.read("tenant", ["key"], LATER + 60)) == [0]

    async def test_expired_counters_are_deleted_by_any_tenants_charges(self, backend: Backend) -> None:
        await backend.meter.add("gone", [Charge("old", 1, LATER), Charge("new", 1, LATER + 1)], NOW)
        await backend.meter.add("tenant", [Charge("key", 1, LATER + 60)], LATER)
        assert list(await backend.meter.read("gone", ["old", "new"], NOW)) == [0, 1]

    async def test_racing_charges_fill_a_limit_exactly(self, backend: Backend) -> None:
        charges = [Charge("a", 1, LATER), Charge("b", 1, LATER, 7)]
        racing = [backend.meter.add("tenant", charges[:: (-1) ** n], NOW) for n in range(30)]
        assert (await asyncio.gather(*racing)).count(None) == 7
        assert list(await backend.meter.read("tenant", ["a", "b"], NOW)) == [7, 7]

    async def test_a_backlog_holds_what_is_unfinished_or_unread(self, backend: Backend) -> None:
        driver = Driver(backend)
        await driver.apply(driver.fenced(await driver.running("ended", thread="one"), next=END))
        await driver.start("next", thread="one")
        await driver.start("delayed", thread="one", not_before=LATER)
        await driver.start("other", thread="two")
        mail = tuple(replace(message(each, "other"), subject=each) for each in ("a1", "a2", "b1", "ca"))
        await driver.apply(driver.commit("other", deliver=mail), driver.commit("other", consume=("a1",)))
        tenant = driver.commit("other").tenant
        unread = Backlog(run_id="other", prefixes=("a", "b"))
        for backlog, length in [(Backlog(), 3), (Backlog(AGENT, "one"), 2), (unread, 2)]:
            assert await backend.meter.length(tenant, backlog, ALL) == length
            assert await backend.meter.length(tenant, backlog, 1) == 1
            assert await backend.meter.length("stranger", backlog, ALL) == 0
            place = [Charge(repr(backlog), 1, LATER, length + 1, backlog)]
            assert await backend.meter.add(tenant, place, NOW) is None
            assert await backend.meter.add(tenant, place, NOW) == Excess(0, LATER)
