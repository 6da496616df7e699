"""Keeping up with a keyring that `rekey` may change at any moment, from another process.

Nothing announces a change, and nothing polls for one. Each kind of call finds out for itself:

- a write is refused by the database, as its mark is old;
- a read meets a mark that it does not know;
- a call that goes by a sealed name would just find nothing, so it reads the keyring afterwards.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Self, TypeVar

from perdure.infrastructure.encryption.keys import Keys, Secrets, UnknownMark
from perdure.infrastructure.storage.sealing import refusal
from perdure.kernel.core.errors import KeyRequired
from perdure.kernel.runtime.sealing import Keyring, Sealing

S = TypeVar("S")
T = TypeVar("T")


class LiveKeyring:
    def __init__(self, backend: Sealing, secrets: Secrets, stored: Keyring) -> None:
        self._backend = backend
        self.secrets = secrets
        self.stored = stored
        self.keys = secrets.unlock(stored)

    @classmethod
    async def open(cls, backend: Sealing, secrets: Secrets) -> Self:
        """Read the keyring, and first seal a database that has none. Raises `ConfigError` for a wrong key."""
        while (stored := await backend.keyring()) is None:
            stored = secrets.lock(Keys.first(), secrets.ids[0])
            if await backend.seal(stored, None):
                live = cls(backend, secrets, stored)
                # Asked only now, when nothing more can be written in the clear.
                if not await backend.holds_unsealed(stored.mark):
                    await live.change(live.keys.settled())
                return live
        return cls(backend, secrets, stored)

    async def change(self, keys: Keys) -> bool:
        """Store these keys under the first secret.

        Returns False if another process changed the keyring first.
        """
        changed = await self._backend.seal(self.secrets.lock(keys, self.secrets.ids[0]), self.stored)
        await self.refresh()
        return changed

    async def refresh(self) -> Keys:
        stored = await self._backend.keyring()
        if stored and stored != self.stored:
            if stored.key_id not in self.secrets.ids:
                raise refusal()
            keys = self.secrets.unlock(stored)
            if keys.serial > self.keys.serial:  # two replies can overtake each other
                self.stored = stored
                self.keys = keys
        return self.keys

    async def write(self, write: Callable[[Keys], Awaitable[T]]) -> T:
        """Call `write` with the keys, and again with newer ones if the database refuses them as old."""
        while True:
            keys = self.keys
            try:
                return await write(keys)
            except KeyRequired:
                if (await self.refresh()).mark == keys.mark:
                    raise

    async def read(self, reading: Awaitable[S], opened: Callable[[Keys, S], T]) -> T:
        """Await `reading`, and open its result with `opened`."""
        # The keys from before the read, as `rekey` may finish while rows in the clear are on their way here.
        keys = self.keys
        return await self.opened(keys, await reading, opened)

    async def opened(self, keys: Keys, stored: S, opened: Callable[[Keys, S], T]) -> T:
        """Open what was read under `keys`. If it has a newer mark, read the keyring and try again."""
        try:
            return opened(keys, stored)
        except UnknownMark:
            return opened(replace(await self.refresh(), in_use=keys.in_use, latest=True), stored)

    async def by_name(self, call: Callable[[Keys], Awaitable[T]]) -> T:
        """Make a call that is harmless to repeat, until no new mark has come into use during it."""
        while True:
            mark = self.keys.mark
            result = await self.write(call)
            if (await self.refresh()).mark == mark:
                return result
