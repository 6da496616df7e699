-- Claims. They must answer exactly as perdure/infrastructure/storage/rules.py does.
--
-- A claim's cost must not depend on the statistics, which a burst always outruns. So `claim` turns sorting off, for
-- the functions that it calls too, and each query asks for an order that only the index meant for it has.

-- Only a query that repeats this condition can use it, so no look-up by id takes it for the primary key.
CREATE INDEX runs_timed_by_tenant ON perdure.runs (tenant, wake_at, id) WHERE wake_at > '-Infinity';

-- Wakes a run whose time has come. It never waits: a run or a thread that is locked is left to a later claim.
-- `passed` has the locks of the threads left so. If a delayed run cannot join its thread, those behind it must not.
CREATE FUNCTION perdure.fire_timer(due perdure.runs, passed bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    key bigint := perdure.thread_lock(due.tenant, due.agent, due.thread);
BEGIN
    IF key = ANY (passed) THEN RETURN passed; END IF;
    IF due.turn = 0 AND NOT pg_try_advisory_xact_lock(key) THEN RETURN passed || key; END IF;
    -- With `=`, the indexes of timers would fit too.
    PERFORM FROM perdure.runs
    WHERE tenant = due.tenant AND id = due.id AND (wake_at, turn) IS NOT DISTINCT FROM (due.wake_at, due.turn)
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN RETURN passed || key; END IF;
    IF due.turn > 0 THEN
        PERFORM perdure.wake(due.tenant, due.id, due.wake_at);
    ELSE
        UPDATE perdure.runs SET status = 'queued', wake_at = NULL, turn = perdure.last_turn(tenant, agent, thread) + 1
        WHERE tenant = due.tenant AND id = due.id;
        PERFORM perdure.admit_next(due.tenant, due.agent, due.thread, due.wake_at);
    END IF;
    RETURN passed;
END $$;

-- Up to `most` tenants that have a due run, in turn from the one after `after_tenant`.
-- It reads one row, the earliest, of each tenant that has a timer.
CREATE FUNCTION perdure.tenants_with_due_runs(_now float8, after_tenant text, most int) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    tenants text[] := '{}';
    previous text := after_tenant;
    has_wrapped boolean := false;
    earliest record;
BEGIN
    WHILE cardinality(tenants) < most LOOP
        SELECT tenant, wake_at INTO earliest FROM perdure.runs
        WHERE tenant > previous AND wake_at > '-Infinity' ORDER BY tenant, wake_at, id LIMIT 1;
        IF FOUND THEN
            EXIT WHEN has_wrapped AND earliest.tenant > after_tenant COLLATE "C";
            IF earliest.wake_at <= _now THEN tenants := tenants || earliest.tenant; END IF;
            previous := earliest.tenant;
        ELSE
            EXIT WHEN has_wrapped;
            has_wrapped := true;
            previous := '';
        END IF;
    END LOOP;
    RETURN tenants;
END $$;

DROP FUNCTION perdure.wake_due;
CREATE FUNCTION perdure.wake_due(_now float8, after_tenant text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    most CONSTANT int := 250; -- TIMERS_PER_ROUND in rules.py
    due perdure.runs;
    seen int := 0;
    passed bigint[] := '{}';
    tenants text[];
    _tenant text;
BEGIN
    FOR due IN SELECT * FROM perdure.runs WHERE wake_at <= _now ORDER BY wake_at, tenant, id LIMIT most LOOP
        passed := perdure.fire_timer(due, passed);
        seen := seen + 1;
    END LOOP;
    IF seen < most THEN RETURN; END IF;
    tenants := perdure.tenants_with_due_runs(_now, after_tenant, most);
    FOREACH _tenant IN ARRAY tenants LOOP
        -- A range, because with `tenant = _tenant` runs_timed would have this order too.
        FOR due IN SELECT * FROM perdure.runs
            WHERE tenant >= _tenant AND (tenant, wake_at) <= (_tenant, _now) AND wake_at > '-Infinity'
            ORDER BY tenant, wake_at, id LIMIT most / cardinality(tenants)
        LOOP
            passed := perdure.fire_timer(due, passed);
        END LOOP;
    END LOOP;
END $$;

-- Whether a run of another of these agents, or of another tenant, is ready.
CREATE OR REPLACE FUNCTION perdure.has_rivals(run perdure.runs, agents text[]) RETURNS boolean
LANGUAGE plpgsql AS $$ BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(agents) AS mine(agent), LATERAL (
            (SELECT tenant FROM perdure.runs WHERE agent = mine.agent AND rank IS NOT NULL
                ORDER BY tenant, rank, id LIMIT 1)
            UNION ALL
            (SELECT tenant FROM perdure.runs WHERE agent = mine.agent AND rank IS NOT NULL AND tenant > run.tenant
                ORDER BY tenant, rank, id LIMIT 1)
        ) ready WHERE (mine.agent, ready.tenant) <> (run.agent, run.tenant));
END $$;

-- Gives each run, and whether a worker died with it. `agents` is in order, and a cap may be NULL.
CREATE OR REPLACE FUNCTION perdure.claim(
    _worker text, agents text[], caps int[], _limit int, _now float8, after_tenant text, _format int, families text[]
) RETURNS TABLE (run perdure.runs, recovered boolean) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET enable_sort = off SET enable_incremental_sort = off SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    room int[] := caps;
BEGIN
    IF _format < 2 THEN PERFORM perdure.refuse_older_process(); END IF;
    PERFORM perdure.sync();
    FOR i IN 1 .. cardinality(agents) LOOP
        IF caps[i] IS NULL THEN
            room[i] := _limit;
        ELSE
            -- Claims of a capped agent take turns, so that each counts the runs of the one before.
            PERFORM pg_advisory_xact_lock(hashtextextended(agents[i], 1));
            room[i] := caps[i] - (SELECT count(*) FROM (
                SELECT FROM perdure.runs WHERE status = 'running' AND agent = agents[i] ORDER BY worker
            ) leased);
        END IF;
    END LOOP;
    PERFORM perdure.wake_due(_now, after_tenant);
    FOR taken IN 1 .. _limit LOOP
        run := perdure.next_ready(agents, room, after_tenant, _format, families, _worker);
        IF run.id IS NULL THEN run := perdure.next_ready(agents, room, '', _format, families, _worker); END IF;
        EXIT WHEN run.id IS NULL;
        room[array_position(agents, run.agent)] := room[array_position(agents, run.agent)] - 1;
        after_tenant := run.tenant;
        recovered := run.worker IS NOT NULL;
        UPDATE perdure.runs SET status = 'running', rank = NULL, epoch = epoch + 1, worker = _worker
        WHERE tenant = run.tenant AND id = run.id RETURNING * INTO run;
        RETURN NEXT;
        -- With nobody to take turns with, one statement takes the rest.
        IF taken = 1 AND families IS NULL AND NOT perdure.has_rivals(run, agents) THEN
            RETURN QUERY WITH was AS MATERIALIZED (
                SELECT ctid, rank, worker FROM perdure.runs
                WHERE agent = run.agent AND tenant = run.tenant AND rank IS NOT NULL AND format <= _format
                  AND _worker <> ALL (passed_by)
                ORDER BY rank, id LIMIT least(_limit - 1, room[array_position(agents, run.agent)])
                FOR UPDATE SKIP LOCKED
            ), leased AS (
                UPDATE perdure.runs r SET status = 'running', rank = NULL, epoch = r.epoch + 1, worker = _worker
                FROM was WHERE r.ctid = was.ctid -- by its key, a plan made for a small table reads all of it
                RETURNING r AS now, was.rank, was.worker
            )
            SELECT leased.now, leased.worker IS NOT NULL FROM leased ORDER BY leased.rank, (leased.now).id;
            RETURN;
        END IF;
    END LOOP;
END $$;
