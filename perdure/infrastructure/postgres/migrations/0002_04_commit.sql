-- Backend.commit. It must answer exactly as perdure/infrastructure/storage/rules.py does.

-- As before, with Commit.overlooked, which arrives as [prefix, the subjects that count all the same].
CREATE OR REPLACE FUNCTION perdure.judge(c jsonb, run perdure.runs) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _tenant text := c->>'tenant';
BEGIN
    IF run.id IS NULL THEN
        IF c ? 'fence' OR NOT coalesce(c->'start' @> jsonb_build_array(jsonb_build_object('id', c->'run_id')), false)
        THEN RETURN 'no_run'; END IF;
    ELSE
        IF c ? 'fence' THEN
            IF run.last_commit = c->>'id' THEN RETURN 'repeated'; END IF;
            IF run.epoch <> (c->'fence'->0)::bigint OR run.seq <> (c->'fence'->1)::bigint THEN RETURN 'stale'; END IF;
        ELSIF c ? 'deliver' THEN
            PERFORM FROM perdure.inbox
            WHERE tenant = _tenant AND agent = run.agent AND thread = run.thread AND id = c->'deliver'->0->>'id';
            IF FOUND THEN RETURN 'repeated'; END IF;
        END IF;
        IF run.epoch <> (c->'epoch')::bigint THEN RETURN 'stale'; END IF;
        IF c ? 'unfinished' AND run.status IN ('completed', 'failed', 'cancelled') THEN RETURN 'ended'; END IF;
        IF run.mail <> (c->'mail')::bigint THEN
            IF NOT c ? 'overlooked' OR run.mail < (c->'mail')::bigint THEN RETURN 'mail'; END IF;
            PERFORM FROM perdure.inbox
            WHERE tenant = _tenant AND run_id = run.id AND number > (c->'mail')::bigint AND data IS NOT NULL
              AND (NOT starts_with(subject, c->'overlooked'->>0) OR c->'overlooked'->1 ? subject)
            LIMIT 1;
            IF FOUND THEN RETURN 'mail'; END IF;
        END IF;
        IF c ? 'next' AND run.status IN ('completed', 'failed', 'cancelled')
            AND perdure.last_turn(_tenant, run.agent, run.thread) <> run.turn THEN RETURN 'thread_busy'; END IF;
    END IF;
    IF c ? 'start' THEN
        PERFORM FROM (
            SELECT n->>'id' AS id, count(*) AS times FROM jsonb_array_elements(c->'start') n GROUP BY 1
        ) named WHERE times > 1 OR perdure.id_used(_tenant, id);
        IF FOUND THEN RETURN 'id_used'; END IF;
        PERFORM FROM jsonb_array_elements(c->'start') n
        WHERE (n->'alone')::boolean AND perdure.first_unfinished(_tenant, n->>'agent', n->>'thread') IS NOT NULL;
        IF FOUND THEN RETURN 'thread_busy'; END IF;
    END IF;
    IF c ? 'close' THEN
        PERFORM FROM jsonb_array_elements(c->'close') s WHERE (s->'required')::boolean
            AND (SELECT outcome IS NULL FROM perdure.requests WHERE tenant = _tenant AND id = s->>'id') IS NOT TRUE;
        IF FOUND THEN RETURN 'settled'; END IF;
    END IF;
    IF c ? 'max_children' THEN
        -- The batch has locked these rows already, unless one was started since.
        PERFORM FROM jsonb_array_elements(c->'max_children') cap WHERE (cap->1)::bigint
            <= (SELECT children FROM perdure.runs WHERE tenant = _tenant AND id = cap->>0 FOR UPDATE);
        IF FOUND THEN RETURN 'over_budget'; END IF;
    END IF;
    RETURN 'applied';
END $$;

-- As the first release's `commit`, with Commit.shared.
-- `touched` has, in order, the [tenant, id] of every run that the commits touch.
-- Plans are kept for a connection's life, and may have been made while the tables were empty.
CREATE FUNCTION perdure.commit_batch(commits jsonb, bytes bytea, touched jsonb)
RETURNS TABLE (outcome text, counter bigint, woke boolean) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    applied jsonb := '{}';
    c jsonb;
    verdict record;
    sharing jsonb[] := '{}';
BEGIN
    PERFORM perdure.sync();
    -- Threads and then runs, each in one order, so that two batches do not deadlock.
    -- Fresh threads are left out, because the server's table of locks holds only a few thousand.
    IF commits @? '$[*].start' OR commits @? '$[*].next' THEN
        PERFORM pg_advisory_xact_lock(key) FROM (
            SELECT perdure.thread_lock(k->>'tenant', n->>'agent', n->>'thread') AS key
            FROM jsonb_array_elements(commits) k, jsonb_array_elements(k->'start') n WHERE NOT n ?| '{not_before,fresh}'
            UNION
            SELECT (SELECT perdure.thread_lock(tenant, agent, thread) FROM perdure.runs
                    WHERE tenant = k->>'tenant' AND id = k->>'run_id')
            FROM jsonb_array_elements(commits) k WHERE k ? 'next' AND k->'next'->>'status' NOT IN ('waiting', 'blocked')
            ORDER BY 1
        ) threads;
    END IF;
    IF jsonb_array_length(touched) > 1 THEN
        PERFORM FROM jsonb_array_elements(touched) t,
            LATERAL (SELECT FROM perdure.runs r WHERE r.tenant = t->>0 AND r.id = t->>1 FOR UPDATE) locked;
    END IF;
    IF commits @? '$[*] ? (@.routine != "starts")' THEN
        applied := coalesce(perdure.apply_appends(commits, bytes), '{}');
    END IF;
    IF commits @? '$[*] ? (@.routine == "starts")' THEN
        applied := applied || coalesce(perdure.apply_starts(commits, bytes), '{}');
    END IF;
    FOR place IN 1 .. jsonb_array_length(commits) LOOP
        c := commits->(place - 1);
        IF applied ? place::text THEN
            outcome := 'applied'; counter := applied->place::text; woke := c ? 'start';
            IF c ? 'next' THEN
                SELECT perdure.admit_next(tenant, agent, thread, (c->'at')::float8) INTO woke
                FROM perdure.runs WHERE tenant = c->>'tenant' AND id = c->>'run_id';
            END IF;
        ELSE
            verdict := perdure.apply(c, bytes);
            outcome := verdict.outcome; counter := verdict.counter; woke := verdict.woke;
        END IF;
        IF c ? 'shared' AND outcome = 'applied' THEN sharing := sharing || c; END IF;
        RETURN NEXT;
    END LOOP;
    -- Last, so that whoever has its lock waits for no row that an erasure has.
    IF sharing <> '{}' THEN PERFORM perdure.share(sharing, bytes); END IF;
END $$;
