"""The members of a backend that take tags, which are stored sealed and looked up by their sealed form."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass

from perdure.infrastructure.encryption import places, records
from perdure.infrastructure.encryption.keyring import LiveKeyring
from perdure.infrastructure.encryption.keys import Keys
from perdure.kernel.messaging.message import Message
from perdure.kernel.runtime.catalog import Catalog, Facet
from perdure.kernel.runtime.erasure import Attribution, Erasure
from perdure.kernel.runtime.records import RunRecord


def _spellings(keys: Keys, tenant: str, tags: Set[str]) -> set[str]:
    """Until `rekey` has finished, a tag may be stored under any key in use."""
    return {cipher.seal_text(tag, places.tag()) for cipher in keys.ciphers(tenant) for tag in tags}


@dataclass
class SealedCatalog:
    _inner: Catalog
    _keyring: LiveKeyring

    async def listed(
        self, tenant: str, facet: Facet, names: Set[str], before: tuple[float, str], since: float, limit: int
    ) -> Sequence[RunRecord]:
        async def read(keys: Keys) -> Sequence[RunRecord]:
            stored = _spellings(keys, tenant, names) if facet is Facet.TAG else names
            return await self._keyring.read(
                self._inner.listed(tenant, facet, stored, before, since, limit),
                lambda keys, runs: [records.open_run(keys, run) for run in runs],
            )

        return await (self._keyring.by_name(read) if facet is Facet.TAG else read(self._keyring.keys))

    async def tagged(self, tenant: str, run_ids: Sequence[str], tags: Set[str]) -> Set[str]:
        return await self._keyring.by_name(
            lambda keys: self._inner.tagged(tenant, run_ids, _spellings(keys, tenant, tags))
        )

    async def first_from(self, tenant: str, place: tuple[float, str]) -> str | None:
        return await self._inner.first_from(tenant, place)

    async def set_codes(self, tenant: str, codes: Mapping[str, tuple[int, str]]) -> None:
        await self._inner.set_codes(tenant, codes)

    async def unread(self, tenant: str, prefix: str, after: tuple[str, int], limit: int) -> Sequence[Message]:
        return await self._keyring.read(
            self._inner.unread(tenant, prefix, after, limit),
            lambda keys, messages: [records.open_message(keys, tenant, each) for each in messages],
        )


class SealedErasure:
    def __init__(self, inner: Erasure, keyring: LiveKeyring) -> None:
        self._inner = inner
        self._keyring = keyring
        # These carry only ids and digests of ids.
        self.runs_of = inner.runs_of
        self.unattributed = inner.unattributed
        self.tombstoned = inner.tombstoned
        self.tenants = inner.tenants
        self.clear = inner.clear
        self.scrub = inner.scrub
        self.sweep = inner.sweep

    async def attribute(self, tenant: str, attributions: Mapping[str, Attribution]) -> None:
        def sealed(keys: Keys) -> dict[str, Attribution]:
            cipher = keys.writer(tenant)
            return {id: records.seal_attribution(cipher, each) for id, each in attributions.items()}

        await self._keyring.write(lambda keys: self._inner.attribute(tenant, sealed(keys)))
