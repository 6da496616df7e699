-- An operator may have made the schema already, for a role that may not.
DO $$ BEGIN
    IF to_regnamespace('perdure') IS NULL THEN CREATE SCHEMA perdure; END IF;
END $$;

-- One row. `identity` keeps this database's keys and channels apart in a Redis that others share.
-- Every table has a key, because a database that publishes all its tables refuses to update one without.
CREATE TABLE perdure.meta (version int NOT NULL, identity text PRIMARY KEY);
INSERT INTO perdure.meta VALUES (0, gen_random_uuid());

-- The columns are those of RunRecord, which explains them. Times are seconds since 1970.
-- Names sort by code point, as they do in the other backends.
CREATE TABLE perdure.runs (
    tenant text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    thread text COLLATE "C" NOT NULL,
    lineage text[] COLLATE "C" NOT NULL,
    format int NOT NULL,
    priority int NOT NULL,
    created_at float8 NOT NULL,
    updated_at float8 NOT NULL,
    status text NOT NULL DEFAULT 'queued',
    reason text NOT NULL DEFAULT '',
    seq bigint NOT NULL DEFAULT 1,
    base bigint NOT NULL DEFAULT 1,
    epoch bigint NOT NULL DEFAULT 0,
    mail bigint NOT NULL DEFAULT 0,
    turn bigint NOT NULL DEFAULT 0,
    admitted boolean NOT NULL DEFAULT false,
    rank float8,
    wake_at float8,
    wake_on_start boolean NOT NULL DEFAULT false,
    worker text COLLATE "C",
    last_commit text NOT NULL DEFAULT '',
    input_tokens bigint NOT NULL DEFAULT 0,
    output_tokens bigint NOT NULL DEFAULT 0,
    cache_read_tokens bigint NOT NULL DEFAULT 0,
    cache_write_tokens bigint NOT NULL DEFAULT 0,
    cost float8 DEFAULT 0,
    seconds float8 NOT NULL DEFAULT 0,
    children bigint NOT NULL DEFAULT 0,
    PRIMARY KEY (tenant, id)
)
-- Spare room lets a commit that only appends leave the indexes alone. Claims step over dead index
-- entries until a vacuum, so one must not wait for a share of a large table to change.
WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_threshold = 2000);

-- The conditions that are always true keep a plan made for an empty table from using that index
-- in place of the primary key.
CREATE INDEX runs_by_age ON perdure.runs (tenant, created_at, id) WHERE created_at > '-Infinity';
CREATE INDEX runs_by_turn ON perdure.runs (tenant, agent, thread, turn) WHERE turn >= 0;
CREATE INDEX runs_by_thread ON perdure.runs (tenant, thread, agent, created_at, id) WHERE cardinality(lineage) = 1;
CREATE INDEX runs_by_tree ON perdure.runs (tenant, (lineage[1])) WHERE cardinality(lineage) > 1;
CREATE INDEX runs_unfinished ON perdure.runs (tenant, agent, thread, turn)
    WHERE status IN ('queued', 'running', 'waiting', 'blocked');
-- A whole lineage could outgrow an index entry, so this holds only its root and its depth.
CREATE INDEX runs_beneath ON perdure.runs (tenant, (lineage[1]), cardinality(lineage), id)
    WHERE cardinality(lineage) > 1 AND status IN ('queued', 'running', 'waiting', 'blocked');
CREATE INDEX runs_ready ON perdure.runs (agent, tenant, rank, id) WHERE rank IS NOT NULL;
CREATE INDEX runs_timed ON perdure.runs (wake_at, tenant, id) WHERE wake_at IS NOT NULL;
CREATE INDEX runs_leased ON perdure.runs (worker, agent) WHERE status = 'running';
CREATE INDEX runs_awaiting_start ON perdure.runs (agent) WHERE wake_on_start;

-- Rows are never updated. Payloads are bytes, because jsonb would refuse or alter some values.
CREATE TABLE perdure.events (
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    seq bigint NOT NULL,
    kind text NOT NULL,
    at float8 NOT NULL,
    data bytea NOT NULL,
    spoken boolean NOT NULL,
    link bytea NOT NULL,
    PRIMARY KEY (tenant, run_id, seq)
);

-- A consumed message loses its data and keeps its id, so that it cannot be delivered again.
CREATE TABLE perdure.inbox (
    tenant text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    thread text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    subject text NOT NULL,
    data bytea,
    at float8 NOT NULL,
    number bigint NOT NULL,
    PRIMARY KEY (tenant, agent, thread, id)
);
CREATE INDEX inbox_unread ON perdure.inbox (tenant, run_id, number) WHERE data IS NOT NULL;

CREATE TABLE perdure.requests (
    tenant text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    lineage text[] COLLATE "C" NOT NULL,
    kind text NOT NULL,
    addressee text COLLATE "C",
    opened_at float8 NOT NULL,
    data bytea NOT NULL,
    outcome bytea,
    PRIMARY KEY (tenant, id)
);
CREATE INDEX requests_by_tree ON perdure.requests (tenant, (lineage[1])) WHERE lineage[1] IS NOT NULL;
CREATE INDEX requests_open ON perdure.requests (tenant, opened_at, id)
    WHERE outcome IS NULL AND opened_at > '-Infinity';

CREATE TABLE perdure.blobs (
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    data bytea NOT NULL,
    PRIMARY KEY (tenant, run_id, key)
);

-- The ids of erased runs, which must never start another.
CREATE TABLE perdure.tombstones (
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, run_id)
);

CREATE TABLE perdure.follows (
    tenant text COLLATE "C" NOT NULL,
    topic text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    thread text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, topic, agent, thread)
);
-- Its condition is always true. It keeps a page of one topic's followers from walking those of every topic.
CREATE INDEX follows_by_follower ON perdure.follows (tenant, agent, thread) WHERE length(topic) >= 0;

CREATE TABLE perdure.slips (
    tenant text COLLATE "C" NOT NULL,
    shelf text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    stamp text NOT NULL,
    data bytea NOT NULL,
    due float8,
    PRIMARY KEY (tenant, shelf, key)
);
CREATE INDEX slips_due ON perdure.slips (due, tenant, shelf, key) WHERE due IS NOT NULL;

CREATE TABLE perdure.workers (
    id text COLLATE "C" PRIMARY KEY,
    agents text[] NOT NULL,
    lease float8 NOT NULL,
    format int NOT NULL,
    expires_at timestamptz NOT NULL
);
