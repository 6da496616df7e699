"""`Presence`, which is optional: whether a worker's process is there, whatever has become of its lease."""

from typing import cast
from unittest import SkipTest

from perdure.kernel.runtime.backend import Backend, Presence
from perdure.testing.conformance.driver import NOW, WORKER, Driver, alive, eventually
from perdure.testing.conformance.leases import SHORT_LEASE


class PresenceChecks:
    async def test_a_worker_is_present_past_its_lease_until_it_leaves(self, backend: Backend) -> None:
        if not getattr(backend.scheduler, "shows_presence", False):
            raise SkipTest("This scheduler does not show presence.")
        presence = cast(Presence, backend.scheduler)

        async def gone() -> bool:
            return not await presence.is_present(WORKER)

        assert await gone()
        async with alive(backend, WORKER, SHORT_LEASE):
            await Driver(backend).running("run")
            await eventually(lambda: backend.scheduler.reap("other", NOW))
            assert await presence.is_present(WORKER)
            assert not await presence.is_present("other")
        assert await eventually(gone)
