-- A run of format 1 has no caller here until Perdure has read that from its log.
ALTER TABLE runs ADD COLUMN caller TEXT;
CREATE INDEX runs_by_caller ON runs (tenant, caller, created_at, id) WHERE caller IS NOT NULL;
CREATE INDEX runs_unattributed ON runs (tenant, id) WHERE caller IS NULL;
CREATE INDEX runs_unattributed_live ON runs (tenant, id)
    WHERE caller IS NULL AND status IN ('queued', 'running', 'waiting', 'blocked');

-- The other people whose words a run holds, the runs outside its tree whose budgets bind it, its tags,
-- and the slips that it shares.
CREATE TABLE run_links (
    tenant TEXT NOT NULL,
    run_id TEXT NOT NULL,
    kind TEXT NOT NULL, -- 'person', 'budget', 'tag' or 'shared'
    name TEXT NOT NULL,
    created_at REAL NOT NULL, -- the run's, so that a tag's runs lie in order
    PRIMARY KEY (tenant, run_id, kind, name)
) WITHOUT ROWID;
CREATE INDEX run_links_by_name ON run_links (tenant, kind, name, created_at, run_id);

-- SQLite has no SHA-256. Perdure turns the old rows into digests, and drops their table, when it opens the file.
ALTER TABLE tombstones RENAME TO plain_tombstones;
-- The digests of erased ids, which must never start another run.
CREATE TABLE tombstones (
    tenant TEXT NOT NULL,
    digest BLOB NOT NULL CHECK (typeof(digest) = 'blob'), -- the first release would put a plain id here
    PRIMARY KEY (tenant, digest)
) WITHOUT ROWID;
