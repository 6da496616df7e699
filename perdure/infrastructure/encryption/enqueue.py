"""`enqueue` with a key. The keyring is read through the application's connection, in its transaction."""

from perdure.infrastructure.encryption import places, records
from perdure.infrastructure.encryption.keys import Keys, Secrets
from perdure.infrastructure.postgres.enqueue import Exchange, Row, Statement, starting
from perdure.infrastructure.storage.sealing import holds_unsealed_sql, keyring_of, slip_of
from perdure.kernel.messaging.events import EventKind
from perdure.kernel.runtime.commit import Commit
from perdure.kernel.storage.codec import Codec
from perdure.kernel.storage.history import Entry

_KEYRING = "SELECT * FROM perdure.held_keyring()"
_SEAL = "SELECT perdure.seal(CAST({} AS text), CAST({} AS bytea), CAST({} AS text))"
# An older snapshot than the statement's own could miss a row that was written just before the seal.
_IS_ALL_SEALED = (
    "WITH given AS (SELECT CAST({} AS bytea) AS bytes, CAST({} AS text) AS text) "
    "SELECT current_setting('transaction_isolation') = 'read committed' "
    f"AND NOT ({holds_unsealed_sql('perdure', '(SELECT bytes FROM given)', '(SELECT text FROM given)')})"
)
_BLOB = """SELECT data FROM perdure.blobs
    WHERE tenant = CAST({} AS text) AND run_id = CAST({} AS text) AND key = CAST({} AS text)"""


def sealed_start(secrets: Secrets, codec: Codec, commit: Commit, blob: tuple[str, bytes] | None) -> Exchange:
    while (stored := (yield Statement(_KEYRING))) is None:
        yield from _sealing(secrets)
    keys = secrets.unlock(keyring_of(*stored))
    tenant = commit.tenant
    run_id = commit.run_id
    cipher = keys.writer(commit.tenant)
    if blob:
        key, data = blob
        blob = cipher.seal_text(key, places.blob_key(run_id)), cipher.seal(data, places.blob(run_id, key))
    existing: Row = yield starting(records.seal_commit(keys, commit), blob)
    if existing is None or existing[2] is None:
        return existing

    agent, thread, first, _ = existing
    event = records.open_entry(keys, tenant, run_id, Entry(1, EventKind.RUN_STARTED, 0, bytes(first))).data
    if key := codec.decode(event).get("blob"):
        for each in keys.ciphers(tenant):
            found = yield Statement(_BLOB, (tenant, run_id, each.seal_text(key, places.blob_key(run_id))))
            if found:
                return agent, thread, event, each.open(bytes(found[0]), places.blob(run_id, key))
    return agent, thread, event, None


def _sealing(secrets: Secrets) -> Exchange:
    """Seal the database, as `LiveKeyring.open` does. If it has no older rows, nothing is left for `rekey`."""
    keys = Keys.first()
    first = slip_of(secrets.lock(keys, secrets.ids[0]))
    is_sealed = yield Statement(_SEAL, (first.stamp, first.data, None))
    if is_sealed and is_sealed[0]:
        is_all_sealed = yield Statement(_IS_ALL_SEALED, (keys.mark.encode(), keys.mark))
        if is_all_sealed and is_all_sealed[0]:
            settled = slip_of(secrets.lock(keys.settled(), secrets.ids[0]))
            yield Statement(_SEAL, (settled.stamp, settled.data, first.stamp))
    return None
