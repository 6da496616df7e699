"""The stores of augments. They find things by name, so names are sealed in a way that keeps them equal.

Until `rekey` has finished, a name has a spelling for each mark in use. A read tries them all. A write stores
the newest and removes the others.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar, cast

from perdure.infrastructure.encryption import places, records
from perdure.infrastructure.encryption.cipher import Cipher
from perdure.infrastructure.encryption.keyring import LiveKeyring
from perdure.infrastructure.encryption.keys import Keys
from perdure.kernel.core.identity import AgentId
from perdure.kernel.runtime.sealing import StoreSealer
from perdure.kernel.storage.graph import Edge, GraphStore
from perdure.kernel.storage.search import Match, Memory, Namespace, Passage, Vector, VectorStore
from perdure.kernel.storage.tasks import Task, TaskStatus, TaskStore

S = TypeVar("S")
T = TypeVar("T")

MAX_TIED = 1000
"""If more passages than this tie for a search's last place, which of them get it is arbitrary."""


@dataclass
class _Names:
    """Makes a store's calls under each spelling that a sealed name may have."""

    _keyring: LiveKeyring
    _given: bool
    """True for the application's own store, whose rows may have any mark that there ever was."""

    def _view(self, keys: Keys) -> Keys:
        return keys.with_every_mark() if self._given else keys

    async def call(self, call: Callable[[Keys], Awaitable[T]]) -> T:
        return await self._keyring.by_name(lambda keys: call(self._view(keys)))

    async def read(self, reading: Callable[[Keys], Awaitable[S]], opened: Callable[[Keys, S], T]) -> T:
        async def read(keys: Keys) -> T:
            return await self._keyring.opened(keys, await reading(keys), opened)

        return await self.call(read)

    async def find(
        self, tenant: str, find: Callable[[Cipher], Awaitable[Iterable[S]]], opened: Callable[[Keys, S], T]
    ) -> list[T]:
        """What is found under each spelling, oldest first."""

        async def find_all(keys: Keys) -> list[S]:
            return [each for cipher in keys.ciphers(tenant) for each in await find(cipher)]

        return await self.read(find_all, lambda keys, found: [opened(keys, each) for each in found])

    async def under_each(self, tenant: str, call: Callable[[Cipher], Awaitable[None]]) -> None:
        async def call_all(keys: Keys) -> None:
            for cipher in keys.ciphers(tenant):
                await call(cipher)

        await self.call(call_all)

    async def put(
        self,
        tenant: str,
        put: Callable[[Cipher], Awaitable[None]],
        remove: Callable[[Cipher], Awaitable[None]],
    ) -> None:
        async def supersede(keys: Keys) -> None:
            *older, newest = keys.ciphers(tenant)
            await put(newest)
            for cipher in older:
                await remove(cipher)

        await self.call(supersede)


def _sealed_ids(cipher: Cipher, space: Namespace, ids: Iterable[str]) -> list[str]:
    return [cipher.seal_text(id, places.passage_id(space.name)) for id in ids]


def _open_id(space: Namespace, keys: Keys, id: str) -> str:
    return keys.open_text(space.tenant, id, places.passage_id(space.name))


def _open_match(space: Namespace, keys: Keys, match: Match) -> Match:
    return Match(_open_id(space, keys, match.id), match.score)


def _best(matches: Sequence[Match], limit: int) -> list[Match]:
    distinct = {match.id: match for match in matches}
    return sorted(distinct.values(), key=lambda match: (-match.score, match.id))[:limit]


async def _sealed_passages(cipher: Cipher, space: Namespace, passages: Sequence[Passage]) -> list[Passage]:
    """Seal passages in a thread, as a long document has hundreds of thousands of terms."""
    return await asyncio.to_thread(lambda: [records.seal_passage(cipher, space, each) for each in passages])


@dataclass
class SealedMemory:
    _inner: Memory
    _names: _Names

    async def put(self, space: Namespace, passages: Sequence[Passage]) -> None:
        async def put(cipher: Cipher) -> None:
            await self._inner.put(space, await _sealed_passages(cipher, space, passages))

        await self._names.put(space.tenant, put, partial(self._delete, space, [p.id for p in passages]))

    async def replace(self, space: Namespace, source: str, passages: Sequence[Passage]) -> None:
        async def replace_all(keys: Keys) -> None:
            *older, newest = keys.ciphers(space.tenant)
            sealed = await _sealed_passages(newest, space, passages)
            place = places.source(space.name)
            # The old ones go first, or `rekey` could move them in among the new.
            for cipher in older:
                await self._inner.replace(space, cipher.seal_text(source, place), [])
                await self._delete(space, [passage.id for passage in passages], cipher)
            await self._inner.replace(space, newest.seal_text(source, place), sealed)

        await self._names.call(replace_all)

    async def _delete(self, space: Namespace, ids: Sequence[str], cipher: Cipher) -> None:
        await self._inner.delete(space, _sealed_ids(cipher, space, ids))

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        await self._names.under_each(space.tenant, partial(self._delete, space, ids))

    async def get(self, space: Namespace, ids: Sequence[str]) -> Sequence[Passage]:
        found = await self._names.find(
            space.tenant,
            lambda cipher: self._inner.get(space, _sealed_ids(cipher, space, ids)),
            lambda keys, passage: records.open_passage(keys, space, passage),
        )
        return list({passage.id: passage for passage in found}.values())

    async def ids(self, space: Namespace, source: str) -> Sequence[str]:
        found = await self._names.find(
            space.tenant,
            lambda cipher: self._inner.ids(space, cipher.seal_text(source, places.source(space.name))),
            partial(_open_id, space),
        )
        return list(dict.fromkeys(found))

    async def sources(self, space: Namespace) -> Mapping[str, str]:
        def opened(keys: Keys, sealed: Mapping[str, str]) -> dict[str, str]:
            pairs = (
                (
                    keys.open_text(space.tenant, source, places.source(space.name)),
                    keys.open_text(space.tenant, version, places.version(space.name)),
                )
                for source, version in sealed.items()
            )
            return dict(sorted(pairs))

        return await self._names.read(lambda _: self._inner.sources(space), opened)

    async def search(
        self, space: Namespace, terms: Sequence[str], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        async def search(cipher: Cipher) -> Sequence[Match]:
            sealed = [cipher.seal_text(term, places.term(space.name)) for term in terms]
            fitting = records.seal_metadata(cipher, space, where)
            found = await self._inner.search(space, sealed, limit + 1, fitting)
            if len(found) > limit > 0 and found[limit].score == found[limit - 1].score:
                # The store breaks a tie by the sealed ids. Here it is broken by the real ones.
                more = await self._inner.search(space, sealed, limit + MAX_TIED, fitting)
                return [match for match in more if match.score >= found[limit].score]
            return found

        return _best(await self._names.find(space.tenant, search, partial(_open_match, space)), limit)

    async def unembedded(self, space: Namespace, model: str, limit: int) -> Sequence[Passage]:
        found = await self._names.read(
            lambda _: self._inner.unembedded(space, model, limit),
            lambda keys, passages: [records.open_passage(keys, space, each) for each in passages],
        )
        return list({passage.id: passage for passage in found}.values())

    async def mark(self, space: Namespace, passages: Sequence[Passage], model: str) -> None:
        bare = [Passage(passage.id, passage.text) for passage in passages]

        async def mark(cipher: Cipher) -> None:
            await self._inner.mark(space, await _sealed_passages(cipher, space, bare), model)

        await self._names.under_each(space.tenant, mark)


@dataclass
class SealedVectorStore:
    """Seals ids and metadata. The numbers stay as they are, since the database compares them."""

    _inner: VectorStore
    _names: _Names

    async def put(self, space: Namespace, model: str, vectors: Sequence[Vector]) -> None:
        ids = [vector.id for vector in vectors]

        async def put(cipher: Cipher) -> None:
            sealed = [
                Vector(id, vector.values, records.seal_metadata(cipher, space, vector.metadata))
                for id, vector in zip(_sealed_ids(cipher, space, ids), vectors, strict=True)
            ]
            await self._inner.put(space, model, sealed)

        await self._names.put(space.tenant, put, partial(self._delete, space, ids))

    async def _delete(self, space: Namespace, ids: Sequence[str], cipher: Cipher) -> None:
        await self._inner.delete(space, _sealed_ids(cipher, space, ids))

    async def delete(self, space: Namespace, ids: Sequence[str]) -> None:
        await self._names.under_each(space.tenant, partial(self._delete, space, ids))

    async def search(
        self, space: Namespace, model: str, values: Sequence[float], limit: int, where: Mapping[str, str]
    ) -> Sequence[Match]:
        async def search(keys: Keys) -> list[Match]:
            spellings = [records.seal_metadata(cipher, space, where) for cipher in keys.ciphers(space.tenant)]
            found: list[Match] = []
            for sealed in spellings if where else [{}]:
                found += await self._inner.search(space, model, values, limit, sealed)
            return found

        found = await self._names.read(search, lambda keys, all: [_open_match(space, keys, m) for m in all])
        return _best(found, limit)


@dataclass
class SealedGraphStore:
    _inner: GraphStore
    _names: _Names

    async def add(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        async def add(cipher: Cipher) -> None:
            await self._inner.add(tenant, scope, [records.seal_edge(cipher, scope, edge) for edge in edges])

        await self._names.put(tenant, add, partial(self._remove, tenant, scope, edges))

    async def _remove(self, tenant: str, scope: str, edges: Sequence[Edge], cipher: Cipher) -> None:
        await self._inner.remove(tenant, scope, [records.seal_edge(cipher, scope, edge) for edge in edges])

    async def remove(self, tenant: str, scope: str, edges: Sequence[Edge]) -> None:
        await self._names.under_each(tenant, partial(self._remove, tenant, scope, edges))

    async def touching(self, tenant: str, scope: str, names: Sequence[str], limit: int) -> Sequence[Edge]:
        def touching(cipher: Cipher) -> Awaitable[Sequence[Edge]]:
            sealed = [cipher.seal_text(name, places.name(scope)) for name in names]
            return self._inner.touching(tenant, scope, sealed, limit)

        found = await self._names.find(
            tenant, touching, lambda keys, edge: records.open_edge(keys, tenant, scope, edge)
        )
        return sorted(set(found))[:limit]


@dataclass
class SealedTaskStore:
    _inner: TaskStore
    _names: _Names

    async def add(self, thread: AgentId, run_id: str, key: str, title: str, limit: int) -> int | None:
        def add(keys: Keys) -> Awaitable[int | None]:
            sealed = keys.writer(thread.tenant).seal_text(title, places.title(thread.name, thread.key))
            return self._inner.add(thread, run_id, key, sealed, limit)

        return await self._names.call(add)

    async def update(self, thread: AgentId, id: int, status: TaskStatus) -> bool:
        return await self._inner.update(thread, id, status)

    async def board(self, thread: AgentId) -> Sequence[Task]:
        def opened(keys: Keys, tasks: Sequence[Task]) -> list[Task]:
            place = places.title(thread.name, thread.key)
            return [replace(task, title=keys.open_text(thread.tenant, task.title, place)) for task in tasks]

        return await self._names.read(lambda _: self._inner.board(thread), opened)


WRAPPERS: Mapping[Any, Callable[[Any, _Names], Any]] = {
    Memory: SealedMemory,
    VectorStore: SealedVectorStore,
    GraphStore: SealedGraphStore,
    TaskStore: SealedTaskStore,
}


@dataclass
class GivenStoreSealer:
    _keyring: LiveKeyring

    def sealed(self, kind: Callable[..., T], store: T) -> T:
        return cast(T, WRAPPERS[kind](store, _Names(self._keyring, True)))


def openers(stocked: Mapping[Any, Callable[[], Any]], keyring: LiveKeyring) -> dict[Any, Callable[[], Any]]:
    """A backend's stores, sealed. One of a kind that cannot be sealed is left out, so it gets no content."""

    async def open_sealed(kind: Any) -> Any:
        opened = stocked[kind]()
        store = await opened if inspect.isawaitable(opened) else opened
        return WRAPPERS[kind](store, _Names(keyring, False))

    sealed: dict[Any, Callable[[], Any]] = {StoreSealer: partial(GivenStoreSealer, keyring)}
    return sealed | {kind: partial(open_sealed, kind) for kind in stocked if kind in WRAPPERS}
