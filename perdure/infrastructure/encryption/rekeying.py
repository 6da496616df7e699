"""`perdure rekey`: bringing all that is stored under the first key of the setting.

The database refuses writes under any older key before the first row is touched, so one pass finds them all.
The keyring says that none is left only once that is true. So this can be killed at any point, and run again.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from perdure.infrastructure.encryption import rows
from perdure.infrastructure.encryption.blobs import SealedFolder
from perdure.infrastructure.encryption.cipher import Damaged
from perdure.infrastructure.encryption.keyring import LiveKeyring
from perdure.infrastructure.encryption.keys import Keys, UnknownMark
from perdure.infrastructure.encryption.rows import Sql, Tally
from perdure.infrastructure.sealing import mark_of
from perdure.kernel.core.errors import ConfigError, Conflict
from perdure.kernel.runtime.backend import Scheduler
from perdure.kernel.storage.graph import Edge

_RUNS_AT_ONCE = 500


class OutsideGraph(Protocol):
    async def rewrite(self, done: str, change: Callable[[str, str, Edge], Edge]) -> int: ...


async def rekey(
    keyring: LiveKeyring,
    scheduler: Scheduler,
    sql: Sql,
    *,
    folder: Path | None,
    artifact_shelf: str,
    graph: OutsideGraph | None,
    clear_cache: Callable[[], Awaitable[None]] | None,
) -> dict[str, Tally]:
    """Gives what was done to each table and other store."""
    if not folder and await sql.rows("SELECT 1 FROM slips WHERE shelf = $1 LIMIT 1", artifact_shelf):
        raise ConfigError(
            "Some artifacts are in a folder, and the setting artifacts is missing. "
            "Set it as your workers have it. Nothing was rekeyed."
        )
    await _rotate(keyring, scheduler)
    # A value that only looks sealed is then plaintext. One with a mark from a later rotation is left alone.
    keys = replace(keyring.keys, latest=True)
    try:
        done = {table.name: await rows.reseal(sql, keys, table) for table in rows.TABLES}
        if folder:
            done["artifacts"] = await _reseal_folder(sql, keys, SealedFolder(folder, keyring), artifact_shelf)
        if graph:
            change = partial(rows.resealed_edge, keys.with_every_mark())
            done["AGE edges"] = Tally(await graph.rewrite(keys.mark, change))
    except UnknownMark:
        raise _overtaken() from None
    while len((now := await keyring.refresh()).in_use) > 1 and now.mark == keys.mark:
        await keyring.change(now.settled())
    if now.mark != keys.mark:
        raise _overtaken()
    if clear_cache:
        await clear_cache()
    await sql.scrub()
    return done


def _overtaken() -> Conflict:
    return Conflict("Another `perdure rekey` has changed the key meanwhile. Let that one finish.")


async def _rotate(keyring: LiveKeyring, scheduler: Scheduler) -> None:
    """A new secret gets new data keys, since whoever had the old secret could have copied the old ones."""
    wanted = keyring.secrets.ids[0]
    while keyring.stored.key_id != wanted:
        if behind := [worker.id for worker in await scheduler.workers() if wanted not in worker.agents]:
            raise Conflict(
                f"These workers lack the new key, and would be shut out: {', '.join(behind[:10])}. "
                "Start them again with encryption_key set to NEW,OLD, and then run this again."
            )
        await keyring.change(keyring.keys.rotated())


async def _reseal_folder(sql: Sql, keys: Keys, folder: SealedFolder, shelf: str) -> Tally:
    """The shelf has a slip for each run that has files."""
    tally, after = Tally(), ("", "")
    select = f"""SELECT tenant, key FROM slips WHERE shelf = $1 AND (tenant, key) > ($2, $3)
        ORDER BY tenant, key LIMIT {_RUNS_AT_ONCE}"""
    while runs := await sql.rows(select, shelf, *after):
        for tenant, run_id in runs:
            for file in await folder.files(tenant, run_id):
                try:
                    tally.sealed += await folder.reseal(keys, tenant, run_id, file)
                except Damaged:
                    tally.damaged += 1
        after = tuple(runs[-1])
    return tally
