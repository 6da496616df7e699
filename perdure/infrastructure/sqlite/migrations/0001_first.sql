-- The columns are those of RunRecord, which explains them. Times are seconds since 1970.
CREATE TABLE runs (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    agent TEXT NOT NULL,
    thread TEXT NOT NULL,
    lineage TEXT NOT NULL, -- the ids, each followed by a line feed
    format INTEGER NOT NULL,
    priority INTEGER NOT NULL,
    created_at REAL NOT NULL,
    updated_at REAL NOT NULL,
    status TEXT NOT NULL,
    reason TEXT NOT NULL,
    seq INTEGER NOT NULL,
    base INTEGER NOT NULL,
    epoch INTEGER NOT NULL,
    mail INTEGER NOT NULL,
    turn INTEGER NOT NULL,
    admitted INTEGER NOT NULL,
    rank REAL,
    wake_at REAL,
    wake_on_start INTEGER NOT NULL,
    worker TEXT,
    last_commit TEXT NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cache_read_tokens INTEGER NOT NULL,
    cache_write_tokens INTEGER NOT NULL,
    cost REAL,
    seconds REAL NOT NULL,
    children INTEGER NOT NULL,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX runs_by_age ON runs (tenant, created_at, id);
CREATE INDEX runs_by_turn ON runs (tenant, agent, thread, turn);
CREATE INDEX runs_by_thread ON runs (tenant, thread, agent, created_at, id) WHERE lineage = id || char(10);
CREATE INDEX runs_by_tree ON runs (tenant, lineage) WHERE lineage != id || char(10);
CREATE INDEX runs_unfinished ON runs (tenant, agent, thread, turn)
    WHERE status IN ('queued', 'running', 'waiting', 'blocked');
-- By root, depth and id. A query must spell these expressions the same way.
CREATE INDEX runs_beneath ON runs (
    tenant, substr(lineage, 1, instr(lineage, char(10))), length(lineage) - length(replace(lineage, char(10), '')), id
) WHERE lineage != id || char(10) AND status IN ('queued', 'running', 'waiting', 'blocked');
CREATE INDEX runs_ready ON runs (agent, tenant, rank, id) WHERE rank IS NOT NULL;
CREATE INDEX runs_timed ON runs (wake_at, tenant, id) WHERE wake_at IS NOT NULL;
CREATE INDEX runs_leased ON runs (worker, agent) WHERE status = 'running';
CREATE INDEX runs_awaiting_start ON runs (agent) WHERE wake_on_start;

CREATE TABLE events (
    tenant TEXT NOT NULL,
    run_id TEXT NOT NULL,
    seq INTEGER NOT NULL,
    kind TEXT NOT NULL,
    at REAL NOT NULL,
    data BLOB NOT NULL,
    spoken INTEGER NOT NULL,
    link BLOB NOT NULL,
    PRIMARY KEY (tenant, run_id, seq)
);

-- A consumed message loses its data and keeps its id, so that it cannot be delivered again.
CREATE TABLE inbox (
    tenant TEXT NOT NULL,
    agent TEXT NOT NULL,
    thread TEXT NOT NULL,
    id TEXT NOT NULL,
    run_id TEXT NOT NULL,
    subject TEXT NOT NULL,
    data BLOB,
    at REAL NOT NULL,
    number INTEGER NOT NULL,
    PRIMARY KEY (tenant, agent, thread, id)
);
CREATE INDEX inbox_unread ON inbox (tenant, run_id, number) WHERE data IS NOT NULL;

CREATE TABLE requests (
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    lineage TEXT NOT NULL,
    kind TEXT NOT NULL,
    addressee TEXT,
    opened_at REAL NOT NULL,
    data BLOB NOT NULL,
    outcome BLOB,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX requests_by_tree ON requests (tenant, lineage);
CREATE INDEX requests_open ON requests (tenant, opened_at, id) WHERE outcome IS NULL;

CREATE TABLE blobs (
    tenant TEXT NOT NULL,
    run_id TEXT NOT NULL,
    key TEXT NOT NULL,
    data BLOB NOT NULL,
    PRIMARY KEY (tenant, run_id, key)
);

-- The ids of erased runs, which must never start another.
CREATE TABLE tombstones (
    tenant TEXT NOT NULL,
    run_id TEXT NOT NULL,
    PRIMARY KEY (tenant, run_id)
) WITHOUT ROWID;

CREATE TABLE follows (
    tenant TEXT NOT NULL,
    topic TEXT NOT NULL,
    agent TEXT NOT NULL,
    thread TEXT NOT NULL,
    PRIMARY KEY (tenant, topic, agent, thread)
) WITHOUT ROWID;
CREATE INDEX follows_by_follower ON follows (tenant, agent, thread);

CREATE TABLE slips (
    tenant TEXT NOT NULL,
    shelf TEXT NOT NULL,
    key TEXT NOT NULL,
    stamp TEXT NOT NULL,
    data BLOB NOT NULL,
    due REAL,
    PRIMARY KEY (tenant, shelf, key)
);
CREATE INDEX slips_due ON slips (due, tenant, shelf, key) WHERE due IS NOT NULL;

CREATE TABLE passages (
    tenant TEXT NOT NULL,
    space TEXT NOT NULL,
    id TEXT NOT NULL,
    source TEXT NOT NULL,
    version TEXT NOT NULL,
    model TEXT NOT NULL,
    metadata TEXT NOT NULL,
    text TEXT NOT NULL,
    PRIMARY KEY (tenant, space, id)
);
CREATE INDEX passages_by_source ON passages (tenant, space, source, version);
CREATE INDEX passages_by_model ON passages (tenant, space, model);

-- Not FTS5, whose ranking would depend on the words of other tenants.
CREATE TABLE postings (
    tenant TEXT NOT NULL,
    space TEXT NOT NULL,
    term TEXT NOT NULL,
    id TEXT NOT NULL,
    weight REAL NOT NULL,
    PRIMARY KEY (tenant, space, term, id)
) WITHOUT ROWID;
CREATE INDEX postings_by_passage ON postings (id, tenant, space);

CREATE TABLE vectors (
    tenant TEXT NOT NULL,
    space TEXT NOT NULL,
    id TEXT NOT NULL,
    model TEXT NOT NULL,
    metadata TEXT NOT NULL,
    embedding BLOB NOT NULL,
    PRIMARY KEY (tenant, space, id)
);
CREATE INDEX vectors_by_model ON vectors (tenant, space, model);

CREATE TABLE counters (
    tenant TEXT NOT NULL,
    key TEXT NOT NULL,
    total REAL NOT NULL,
    expires REAL NOT NULL,
    PRIMARY KEY (tenant, key)
) WITHOUT ROWID;
CREATE INDEX counters_by_end ON counters (expires);

CREATE TABLE edges (
    tenant TEXT NOT NULL,
    scope TEXT NOT NULL,
    subject TEXT NOT NULL,
    relation TEXT NOT NULL,
    object TEXT NOT NULL,
    PRIMARY KEY (tenant, scope, subject, relation, object)
) WITHOUT ROWID;
CREATE INDEX edges_by_object ON edges (tenant, scope, object);

CREATE TABLE tasks (
    tenant TEXT NOT NULL,
    agent TEXT NOT NULL,
    thread TEXT NOT NULL,
    id INTEGER NOT NULL,
    run_id TEXT NOT NULL,
    key TEXT NOT NULL,
    title TEXT NOT NULL,
    status TEXT NOT NULL,
    PRIMARY KEY (tenant, agent, thread, id)
) WITHOUT ROWID;
CREATE INDEX tasks_by_run ON tasks (run_id, tenant);
CREATE TRIGGER erase_tasks AFTER DELETE ON runs BEGIN
    DELETE FROM tasks WHERE tenant = OLD.tenant AND run_id = OLD.id;
END;

CREATE TABLE workers (
    id TEXT PRIMARY KEY,
    agents TEXT NOT NULL,
    lease REAL NOT NULL,
    format INTEGER NOT NULL,
    expires_at REAL NOT NULL
);
