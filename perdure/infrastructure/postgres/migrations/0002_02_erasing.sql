-- A run of format 1 has no caller here until Perdure has read that from its log.
ALTER TABLE perdure.runs ADD COLUMN caller text COLLATE "C";
CREATE INDEX runs_by_caller ON perdure.runs (tenant, caller, created_at, id) WHERE caller IS NOT NULL;
CREATE INDEX runs_unattributed ON perdure.runs (tenant, id) WHERE caller IS NULL;
CREATE INDEX runs_unattributed_live ON perdure.runs (tenant, id)
    WHERE caller IS NULL AND status IN ('queued', 'running', 'waiting', 'blocked');

-- The other people whose words a run holds, the runs outside its tree whose budgets bind it, its tags,
-- and the slips that it shares.
CREATE TABLE perdure.run_links (
    tenant text COLLATE "C" NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    kind text COLLATE "C" NOT NULL, -- 'person', 'budget', 'tag' or 'shared'
    name text COLLATE "C" NOT NULL,
    created_at float8 NOT NULL DEFAULT 0, -- the run's, so that a tag's runs lie in order
    -- Each index begins with the column that it is searched by, so no plan made for an empty table takes the other.
    PRIMARY KEY (run_id, tenant, kind, name)
);
CREATE INDEX run_links_by_name ON perdure.run_links (name, tenant, kind);

-- As `tombstone` in perdure/kernel/runtime/erasure.py.
CREATE FUNCTION perdure.tombstone(tenant text, id text) RETURNS bytea LANGUAGE sql STABLE
RETURN substring(sha256(convert_to(tenant || chr(10) || id, 'UTF8')) FOR 16);

-- This rewrites the table, so the ids are in none of its pages afterwards.
ALTER TABLE perdure.tombstones ALTER COLUMN run_id TYPE bytea USING perdure.tombstone(tenant, run_id);
ALTER TABLE perdure.tombstones RENAME COLUMN run_id TO digest;

CREATE OR REPLACE FUNCTION perdure.id_used(_tenant text, _id text) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
    RETURN EXISTS (SELECT FROM perdure.runs WHERE tenant = _tenant AND id = _id)
        OR EXISTS (SELECT FROM perdure.tombstones WHERE tenant = _tenant AND digest = perdure.tombstone(_tenant, _id));
END $$;

-- A link is [kind, name].
CREATE FUNCTION perdure.link(_tenant text, _id text, links jsonb) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO perdure.run_links
    SELECT _tenant, _id, link->>0, link->>1, (SELECT created_at FROM perdure.runs WHERE tenant = _tenant AND id = _id)
    FROM jsonb_array_elements(links) link
    ON CONFLICT DO NOTHING;
END $$;

-- As before, with the caller and the links.
CREATE OR REPLACE FUNCTION perdure.start(_tenant text, new jsonb, _at float8, bytes bytea) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _turn bigint := CASE WHEN new ? 'not_before' THEN 0 ELSE perdure.last_turn(_tenant, new->>'agent', new->>'thread') + 1 END;
    _admitted boolean := _turn = 1 OR (_turn > 1 AND perdure.first_unfinished(_tenant, new->>'agent', new->>'thread') IS NULL);
BEGIN
    INSERT INTO perdure.runs (
        tenant, id, agent, thread, lineage, format, priority, created_at, updated_at, turn, admitted, rank, wake_at, caller
    ) VALUES (
        _tenant, new->>'id', new->>'agent', new->>'thread', ARRAY(SELECT jsonb_array_elements_text(new->'lineage')),
        (new->'format')::int, (new->'priority')::int, _at, _at, _turn, _admitted,
        CASE WHEN _admitted THEN perdure.rank((new->'priority')::int, _at) END, (new->'not_before')::float8, new->>'caller'
    );
    IF new ? 'links' THEN PERFORM perdure.link(_tenant, new->>'id', new->'links'); END IF;
    PERFORM perdure.append(_tenant, new->>'id', new->'events', bytes);
    RETURN _admitted;
END $$;

-- As before, with the caller and the links.
CREATE OR REPLACE FUNCTION perdure.apply_starts(commits jsonb, bytes bytea) RETURNS jsonb
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
DECLARE counters jsonb;
BEGIN
    WITH asked AS MATERIALIZED (
        SELECT place, k->>'tenant' AS tenant, k->>'run_id' AS id, (k->'at')::float8 AS at, k->'start'->0 AS new
        FROM jsonb_array_elements(commits) WITH ORDINALITY batch(k, place)
        WHERE CASE WHEN k->>'routine' = 'starts' THEN NOT perdure.id_used(k->>'tenant', k->>'run_id') END
    ), started AS (
        INSERT INTO perdure.runs (
            tenant, id, agent, thread, lineage, format, priority, created_at, updated_at, turn, admitted, rank, caller
        )
        SELECT tenant, id, new->>'agent', new->>'thread', ARRAY(SELECT jsonb_array_elements_text(new->'lineage')),
            (new->'format')::int, (new->'priority')::int, at, at, 1, true, perdure.rank((new->'priority')::int, at),
            new->>'caller'
        FROM asked
    ), logged AS (
        INSERT INTO perdure.events
        SELECT tenant, id, (e->0)::bigint, e->>1, (e->2)::float8, perdure.event_data(bytes, e), (e->3)::boolean,
            perdure.event_link(bytes, e)
        FROM asked, jsonb_array_elements(new->'events') e
    )
    SELECT jsonb_object_agg(place, 0) INTO counters FROM asked;
    IF commits @? '$[*].start[*].links' THEN
        INSERT INTO perdure.run_links
        SELECT k->>'tenant', k->>'run_id', link->>0, link->>1, (k->'at')::float8
        FROM jsonb_array_elements(commits) WITH ORDINALITY batch(k, place), jsonb_array_elements(k->'start'->0->'links') link
        WHERE counters ? place::text ON CONFLICT DO NOTHING;
    END IF;
    RETURN counters;
END $$;

-- Erasure.attribute. The lock keeps a link from outliving a run that is being erased.
CREATE FUNCTION perdure.attribute(_tenant text, attributions jsonb) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE given jsonb;
BEGIN
    PERFORM perdure.sync();
    FOR given IN SELECT jsonb_array_elements(attributions) LOOP
        UPDATE perdure.runs SET caller = coalesce(caller, given->>'caller') WHERE tenant = _tenant AND id = given->>'id';
        IF FOUND THEN PERFORM perdure.link(_tenant, given->>'id', given->'links'); END IF;
    END LOOP;
END $$;

-- A tool can outlive its run, and nothing would ever erase what it put afterwards.
CREATE FUNCTION perdure.drop_blob_of_erased_run() RETURNS trigger
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$ BEGIN
    PERFORM FROM perdure.runs WHERE tenant = NEW.tenant AND id = NEW.run_id FOR KEY SHARE; -- waits for an erasure
    IF FOUND THEN RETURN NEW; END IF;
    PERFORM FROM perdure.tombstones WHERE tenant = NEW.tenant AND digest = perdure.tombstone(NEW.tenant, NEW.run_id);
    RETURN CASE WHEN NOT FOUND THEN NEW END;
END $$;
CREATE TRIGGER drop_blob_of_erased_run BEFORE INSERT ON perdure.blobs
FOR EACH ROW EXECUTE FUNCTION perdure.drop_blob_of_erased_run();

-- A thread's runs, and those whose root is one of them. Each query asks for an order that only the index meant for
-- it has. BETWEEN is there because `=` would leave nothing to order by.
CREATE FUNCTION perdure.trees(_tenant text, _agent text, _thread text) RETURNS SETOF perdure.runs
LANGUAGE plpgsql STABLE SET enable_sort = off AS $$ BEGIN
    RETURN QUERY WITH own AS MATERIALIZED (
        SELECT * FROM perdure.runs WHERE tenant = _tenant AND agent = _agent AND thread = _thread AND turn >= 0
        ORDER BY turn
    )
    SELECT * FROM own
    UNION ALL
    SELECT child.* FROM own, LATERAL (
        SELECT * FROM perdure.runs
        WHERE tenant = _tenant AND cardinality(lineage) > 1 AND lineage[1] BETWEEN own.id AND own.id
        ORDER BY lineage[1] OFFSET 0
    ) child WHERE (child.agent, child.thread) <> (_agent, _thread);
END $$;

CREATE FUNCTION perdure.is_active(run perdure.runs, _before float8) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN run.status NOT IN ('completed', 'failed', 'cancelled') OR coalesce(run.updated_at >= _before, false);

-- Commit.shared, for commits that have applied. A slip is [the name of its link, shelf, key, stamp, data].
-- The lock, whose seed is 6, keeps `drop_unshared` from missing a link that is not committed yet.
CREATE FUNCTION perdure.share(commits jsonb[], bytes bytea) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    PERFORM pg_advisory_xact_lock_shared(key)
    FROM (SELECT DISTINCT hashtextextended(c->>'tenant', 6) AS key FROM unnest(commits) c ORDER BY 1) tenants;
    WITH shared AS MATERIALIZED (
        SELECT c->>'tenant' AS tenant, c->>'run_id' AS run_id, slip, place
        FROM unnest(commits) WITH ORDINALITY batch(c, place), jsonb_array_elements(c->'shared') slip
    ), linked AS (
        INSERT INTO perdure.run_links SELECT tenant, run_id, 'shared', slip->>0 FROM shared ON CONFLICT DO NOTHING
    )
    -- In one order, so that two batches do not deadlock.
    INSERT INTO perdure.slips
    SELECT tenant, slip->>1, slip->>2, slip->>3, perdure.slice(bytes, slip->4)
    FROM (SELECT DISTINCT ON (tenant, slip->>0) tenant, slip FROM shared ORDER BY tenant, slip->>0, place) firsts
    ON CONFLICT DO NOTHING;
END $$;

CREATE FUNCTION perdure.is_shared(_tenant text, _name text) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
    RETURN EXISTS (SELECT FROM perdure.run_links WHERE name = _name AND tenant = _tenant AND kind = 'shared');
END $$;

-- Deletes those of these slips that no run shares any more. Commits are held up only if there is one.
CREATE FUNCTION perdure.drop_unshared(_tenant text, names text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE _name text;
BEGIN
    -- Erasures take turns here, by seed 7. Otherwise each of the last two would see the other's link.
    PERFORM pg_advisory_xact_lock(hashtextextended(_tenant, 7));
    FOR _name IN SELECT DISTINCT unnest(names) LOOP
        CONTINUE WHEN perdure.is_shared(_tenant, _name);
        PERFORM pg_advisory_xact_lock(hashtextextended(_tenant, 6));
        CONTINUE WHEN perdure.is_shared(_tenant, _name);
        DELETE FROM perdure.slips
        WHERE tenant = _tenant AND shelf = split_part(_name, chr(10), 1) AND key = split_part(_name, chr(10), 2);
    END LOOP;
END $$;

-- Backend.erase. It must answer exactly as perdure/infrastructure/storage/rules.py does.
-- Each row is read a fixed number of times: a tree's requests once, and a thread's messages once.
CREATE OR REPLACE FUNCTION perdure.erase(_tenant text, _agent text, _thread text, _before float8, _limit int)
RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    found_runs perdure.runs[];
    ids jsonb; -- the keys of an object are found by bisection, and an array's items by a scan
    erased text[];
    shared text[] := '{}';
    _name text;
    run perdure.runs;
    place record;
BEGIN
    PERFORM perdure.sync();
    PERFORM pg_advisory_xact_lock(perdure.thread_lock(_tenant, _agent, _thread));
    -- One snapshot. If all have ended in it, none is left that could add a child.
    found_runs := ARRAY(SELECT r FROM perdure.trees(_tenant, _agent, _thread) r ORDER BY r.id COLLATE "C");
    IF EXISTS (SELECT FROM unnest(found_runs) r WHERE perdure.is_active(r, _before)) THEN RETURN NULL; END IF;
    FOREACH run IN ARRAY found_runs LOOP
        SELECT * INTO run FROM perdure.runs WHERE tenant = _tenant AND id = run.id FOR UPDATE;
        IF FOUND AND perdure.is_active(run, _before) THEN RETURN NULL; END IF;
        PERFORM FROM perdure.run_links l,
            LATERAL (SELECT r FROM perdure.runs r WHERE r.tenant = _tenant AND r.id = l.run_id OFFSET 0) bound
        WHERE l.name = run.id AND l.tenant = _tenant AND l.kind = 'budget' AND perdure.is_active(bound.r, _before)
        LIMIT 1;
        IF FOUND THEN RETURN NULL; END IF;
    END LOOP;
    SELECT jsonb_object_agg(id, true) INTO ids FROM unnest(found_runs);
    FOR place IN SELECT DISTINCT lineage[1] AS root FROM unnest(found_runs) LOOP
        PERFORM FROM perdure.requests WHERE tenant = _tenant AND lineage[1] = place.root
            AND outcome IS NULL AND ids ? lineage[cardinality(lineage)] LIMIT 1;
        IF FOUND THEN RETURN NULL; END IF;
    END LOOP;

    found_runs := ARRAY(
        SELECT r FROM unnest(found_runs) r ORDER BY cardinality(r.lineage) DESC, r.turn, r.id COLLATE "C" LIMIT _limit);
    erased := ARRAY(SELECT id FROM unnest(found_runs));
    SELECT jsonb_object_agg(id, true) INTO ids FROM unnest(found_runs);
    FOREACH run IN ARRAY found_runs LOOP
        DELETE FROM perdure.runs WHERE tenant = _tenant AND id = run.id;
        DELETE FROM perdure.events WHERE tenant = _tenant AND run_id = run.id;
        DELETE FROM perdure.blobs WHERE tenant = _tenant AND run_id = run.id;
        FOR _name IN WITH deleted AS (
            DELETE FROM perdure.run_links WHERE run_id = run.id AND tenant = _tenant RETURNING kind, name
        ) SELECT name FROM deleted WHERE kind = 'shared' LOOP
            shared := shared || _name;
        END LOOP;
    END LOOP;
    FOR place IN SELECT DISTINCT lineage[1] AS root FROM unnest(found_runs) LOOP
        DELETE FROM perdure.requests
        WHERE tenant = _tenant AND lineage[1] = place.root AND ids ? lineage[cardinality(lineage)];
    END LOOP;
    FOR place IN SELECT DISTINCT agent, thread FROM unnest(found_runs) LOOP
        WITH deleted AS (
            DELETE FROM perdure.inbox
            WHERE tenant = _tenant AND agent = place.agent AND thread = place.thread AND ids ? run_id
            RETURNING id, subject
        )
        INSERT INTO perdure.tombstones SELECT _tenant, perdure.tombstone(_tenant, substr(id, length('steer/') + 1))
        FROM deleted WHERE subject = 'steer' ON CONFLICT DO NOTHING;
    END LOOP;
    INSERT INTO perdure.tombstones SELECT _tenant, perdure.tombstone(_tenant, id) FROM unnest(erased) id
    ON CONFLICT DO NOTHING;
    IF shared <> '{}' THEN PERFORM perdure.drop_unshared(_tenant, shared); END IF;
    RETURN erased;
END $$;

-- Erasure.clear.
CREATE FUNCTION perdure.clear_stores(_tenant text, _space text, _scope text) RETURNS void
LANGUAGE plpgsql SET jit = off AS $$ BEGIN
    PERFORM perdure.write_passages(
        _tenant, _space, NULL, ARRAY(SELECT id FROM perdure.passages WHERE tenant = _tenant AND space = _space), '[]');
    DELETE FROM perdure.vectors WHERE tenant = _tenant AND space = _space;
    DELETE FROM perdure.edges WHERE tenant = _tenant AND scope = _scope;
END $$;
