"""The cold backend's `Erasure`, whose sweep also covers the pages in Redis."""

from dataclasses import dataclass
from typing import Any

from redis.exceptions import RedisError

from perdure.infrastructure.redis.journal import RedisJournal
from perdure.infrastructure.storage.server_url import ServerUrl
from perdure.kernel.core.errors import Unavailable
from perdure.kernel.runtime.erasure import Erasure


@dataclass
class RedisErasure:
    _cold: Erasure
    _journal: RedisJournal
    _url: ServerUrl

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cold, name)

    async def sweep(self, tenant: str) -> None:
        """Also drop the cached pages of erased runs.

        Pages stay behind if the process that erased a run died, could not reach Redis, or did not know of it.
        """
        await self._cold.sweep(tenant)
        try:
            async for digests in self._journal.cached():
                await self._journal.drop(await self._cold.tombstoned(tenant, digests))
        except (RedisError, OSError) as error:
            raise Unavailable(
                f"The data is erased, but {self._url.label} may keep a copy for an hour, as it cannot be "
                f"reached: {self._url.scrub(error)}. Erase again when it is back."
            ) from None
