-- Outbox and Census.

-- The columns are those of Notice. One that has been delivered stays, so that its news is not told again.
CREATE TABLE perdure.notices (
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    audience text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    kind text NOT NULL,
    code text NOT NULL,
    seq bigint NOT NULL,
    at float8 NOT NULL,
    due float8,
    attempts int NOT NULL,
    PRIMARY KEY (tenant, run_id, id, audience)
);
-- Its condition on `due` is one that only the query meant for it repeats.
CREATE INDEX notices_due ON perdure.notices (audience, due, tenant, run_id, id) WHERE due > '-Infinity';
CREATE INDEX notices_by_age ON perdure.notices (at);

CREATE FUNCTION perdure.erase_notices() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    DELETE FROM perdure.notices WHERE tenant = OLD.tenant AND run_id = OLD.id;
    RETURN NULL;
END $$;
CREATE TRIGGER erase_notices AFTER DELETE ON perdure.runs FOR EACH ROW EXECUTE FUNCTION perdure.erase_notices();

-- As before, and it keeps the notices.
CREATE OR REPLACE FUNCTION perdure.file(run perdure.runs, c jsonb, bytes bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE item jsonb;
BEGIN
    FOR item IN SELECT jsonb_array_elements(c->'consume') LOOP
        UPDATE perdure.inbox SET data = NULL
        WHERE tenant = run.tenant AND agent = run.agent AND thread = run.thread AND id = item->>0 AND run_id = run.id;
    END LOOP;
    FOR item IN SELECT jsonb_array_elements(c->'open') LOOP
        INSERT INTO perdure.requests VALUES (
            run.tenant, item->>'id', ARRAY(SELECT jsonb_array_elements_text(item->'lineage')), item->>'kind',
            item->>'to', (item->'at')::float8, perdure.slice(bytes, item->'data')
        ) ON CONFLICT DO NOTHING;
    END LOOP;
    FOR item IN SELECT jsonb_array_elements(c->'close') LOOP
        UPDATE perdure.requests SET outcome = perdure.slice(bytes, item->'outcome')
        WHERE tenant = run.tenant AND id = item->>'id' AND outcome IS NULL;
    END LOOP;
    IF c ? 'notices' THEN
        INSERT INTO perdure.notices SELECT * FROM jsonb_populate_recordset(NULL::perdure.notices, c->'notices')
        ON CONFLICT DO NOTHING;
    END IF;
END $$;

CREATE TABLE perdure.totals (
    name text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    label text COLLATE "C" NOT NULL,
    value float8 NOT NULL,
    PRIMARY KEY (name, agent, label)
);

-- Its condition on `id` is always true. Only a query that repeats it can use the index.
CREATE INDEX runs_blocked ON perdure.runs (tenant, code) WHERE status = 'blocked' AND length(id) >= 0;

-- Census.count, for the tenants from `low` to `high`. It steps from one agent to the next in the index of the queue.
-- Each query asks for an order that only the index meant for it has.
CREATE FUNCTION perdure.headcounts(low text, high text, _limit bigint)
RETURNS TABLE (its_agent text, its_status text, its_code text, runs bigint, since float8) LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE _agent text := '';
BEGIN
    LOOP
        SELECT agent INTO _agent FROM perdure.runs WHERE rank IS NOT NULL AND agent > _agent
        ORDER BY agent, tenant, rank LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN QUERY SELECT _agent, 'queued', '', count(*), min(rank - perdure.rank(priority, 0)) FROM (
            SELECT rank, priority FROM perdure.runs
            WHERE rank IS NOT NULL AND agent = _agent AND tenant BETWEEN low AND high ORDER BY tenant, rank LIMIT _limit
        ) queued HAVING count(*) > 0;
    END LOOP;
    RETURN QUERY SELECT agent::text, 'running', '', count(*), NULL::float8 FROM (
        SELECT agent, tenant FROM perdure.runs WHERE status = 'running' ORDER BY worker, agent OFFSET 0
    ) running WHERE tenant BETWEEN low AND high GROUP BY agent;
    RETURN QUERY SELECT agent::text, 'blocked', code::text, count(*), NULL::float8 FROM (
        SELECT agent, code FROM perdure.runs WHERE status = 'blocked' AND length(id) >= 0 AND tenant BETWEEN low AND high
        ORDER BY tenant, code LIMIT _limit
    ) blocked GROUP BY agent, code;
END $$;

-- Census.oldest_request. It reads the first open request of each tenant.
CREATE FUNCTION perdure.oldest_request() RETURNS float8 LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    _tenant text := '';
    first float8;
    oldest float8;
BEGIN
    LOOP
        SELECT tenant, opened_at INTO _tenant, first FROM perdure.requests
        WHERE outcome IS NULL AND opened_at > '-Infinity' AND tenant > _tenant ORDER BY tenant, opened_at LIMIT 1;
        EXIT WHEN NOT FOUND;
        oldest := least(oldest, first);
    END LOOP;
    RETURN oldest;
END $$;
