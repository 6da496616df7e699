"""`perdure rekey`: bringing all that is stored under the first key of the setting.

The database refuses writes under any older key before the first row is touched, so one pass finds them all.
The keyring says that none is left only once that is true. So this can be killed at any point, and run again.
"""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from perdure.infrastructure.encryption import rows
from perdure.infrastructure.encryption.blobs import SealedFolder
from perdure.infrastructure.encryption.cipher import Damaged
from perdure.infrastructure.encryption.keyring import LiveKeyring
from perdure.infrastructure.encryption.keys import Keys
from perdure.infrastructure.encryption.rows import Sql, Tally
from perdure.kernel.core.errors import ConfigError, Conflict
from perdure.kernel.runtime.backend import Scheduler
from perdure.kernel.storage.graph import Edge

_RUNS_AT_ONCE = 500
"""Runs with artifacts are listed in pages, so that memory does not grow with the database."""


class OutsideGraph(Protocol):
    async def rewrite(
        self, done: str, change: Callable[[str, str, Sequence[Edge]], Awaitable[Sequence[Edge]]]
    ) -> int: ...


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
    """Seal every store with the newest key. Returns what was done to each table and other store."""
    if not folder and await sql.rows("SELECT 1 FROM slips WHERE shelf = $1 LIMIT 1", artifact_shelf):
        raise ConfigError(
            "Some artifacts are in a folder, and the setting artifacts is missing. "
            "Set it as your workers have it. Nothing was rekeyed."
        )
    await _rotate(keyring, scheduler)
    keys = keyring.keys

    async def confirm() -> Keys:
        """The keys as they are now. Raises `Conflict` if another rotation has begun.

        Call this after reading rows, or one that a later rotation has sealed could be taken for plaintext.
        """
        if (now := await keyring.refresh()).mark != keys.mark:
            raise Conflict("Another `perdure rekey` has changed the key meanwhile. Let that one finish.")
        return replace(now, latest=True)

    async def reseal_edges(tenant: str, scope: str, edges: Sequence[Edge]) -> list[Edge]:
        every = (await confirm()).with_every_mark()
        return [rows.resealed_edge(every, tenant, scope, edge) for edge in edges]

    done = {table.name: await rows.reseal(sql, table, keys, confirm) for table in rows.TABLES}
    if folder:
        done["artifacts"] = await _reseal_folder(sql, SealedFolder(folder, keyring), artifact_shelf, confirm)
    if graph:
        done["age"] = Tally(await graph.rewrite(keys.mark, reseal_edges))
    while len((now := await confirm()).in_use) > 1:
        await keyring.change(now.settled())
    await sql.scrub()
    if clear_cache:
        await clear_cache()
    return done


async def _rotate(keyring: LiveKeyring, scheduler: Scheduler) -> None:
    """Make new data keys if the secret is new, since whoever had the old secret could have copied them."""
    wanted = keyring.secrets.ids[0]
    while keyring.stored.key_id != wanted:
        if behind := [worker.id for worker in await scheduler.workers() if wanted not in worker.agents]:
            raise Conflict(
                f"These workers lack the new key, and would be shut out: {', '.join(behind[:10])}. "
                "Start them again with encryption_key set to NEW,OLD, and then run this again."
            )
        await keyring.change(keyring.keys.rotated())


async def _reseal_folder(
    sql: Sql, folder: SealedFolder, shelf: str, confirm: Callable[[], Awaitable[Keys]]
) -> Tally:
    """Seal the artifacts in the folder. `shelf` has a record for each run that has any."""
    tally = Tally()
    after = ("", "")
    select = f"""SELECT tenant, key FROM slips WHERE shelf = $1 AND (tenant, key) > ($2, $3)
        ORDER BY tenant, key LIMIT {_RUNS_AT_ONCE}"""
    while runs := await sql.rows(select, shelf, *after):
        for tenant, run_id in runs:
            files = await folder.files(tenant, run_id)
            keys = await confirm()
            for file in files:
                try:
                    tally.sealed += await folder.reseal(keys, tenant, run_id, file)
                except Damaged:
                    tally.damaged += 1
        after = tuple(runs[-1])
    return tally
