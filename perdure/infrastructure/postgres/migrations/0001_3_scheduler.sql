-- Claims, takeovers and erasing. They must answer exactly as perdure/infrastructure/tables.py does.

CREATE FUNCTION perdure.wake_due(_now float8) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    due record;
    key bigint;
    passed bigint[] := '{}';
BEGIN
    FOR due IN SELECT tenant, id, agent, thread, turn, wake_at FROM perdure.runs
        WHERE wake_at <= _now ORDER BY wake_at, tenant, id LIMIT 500
    LOOP
        -- It never waits. If a delayed run cannot join its thread now, those behind it must not either.
        key := perdure.thread_lock(due.tenant, due.agent, due.thread);
        CONTINUE WHEN key = ANY (passed);
        IF due.turn > 0 OR pg_try_advisory_xact_lock(key) THEN
            PERFORM FROM perdure.runs
            WHERE tenant = due.tenant AND id = due.id AND wake_at + 0 = due.wake_at AND turn + 0 = due.turn
            FOR UPDATE SKIP LOCKED;
            IF FOUND AND due.turn > 0 THEN
                PERFORM perdure.wake(due.tenant, due.id, due.wake_at);
                CONTINUE;
            ELSIF FOUND THEN
                UPDATE perdure.runs
                SET status = 'queued', wake_at = NULL, turn = perdure.last_turn(tenant, agent, thread) + 1
                WHERE tenant = due.tenant AND id = due.id;
                PERFORM perdure.admit_next(due.tenant, due.agent, due.thread, due.wake_at);
                CONTINUE;
            END IF;
        END IF;
        passed := passed || key;
    END LOOP;
END $$;

CREATE FUNCTION perdure.next_ready(agents text[], room int[], after_tenant text, _format int, families text[])
RETURNS perdure.runs LANGUAGE plpgsql AS $$
DECLARE run perdure.runs;
BEGIN
    SELECT first.* INTO run FROM unnest(agents, room) AS mine(agent, free), LATERAL (
        SELECT * FROM perdure.runs r
        WHERE r.agent = mine.agent AND r.tenant > after_tenant AND r.rank IS NOT NULL AND r.format <= _format
          AND (families IS NULL OR r.tenant || chr(10) || split_part(r.thread, ' > ', 1) = ANY (families))
        ORDER BY r.tenant, r.rank, r.id LIMIT 1 FOR UPDATE SKIP LOCKED
    ) first WHERE mine.free > 0 ORDER BY first.tenant, first.rank, first.id LIMIT 1;
    RETURN run;
END $$;

-- Whether a run of another of these agents, or of another tenant, is ready.
CREATE FUNCTION perdure.has_rivals(run perdure.runs, agents text[]) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
    RETURN EXISTS (
        SELECT FROM unnest(agents) AS mine(agent), LATERAL (
            (SELECT tenant FROM perdure.runs WHERE agent = mine.agent AND rank IS NOT NULL ORDER BY tenant LIMIT 1)
            UNION ALL
            (SELECT tenant FROM perdure.runs WHERE agent = mine.agent AND rank IS NOT NULL AND tenant > run.tenant
                ORDER BY tenant LIMIT 1)
        ) ready WHERE (mine.agent, ready.tenant) <> (run.agent, run.tenant));
END $$;

-- Gives each run, and whether a worker died with it. `agents` is in order, and a cap may be NULL.
CREATE FUNCTION perdure.claim(
    _worker text, agents text[], caps int[], _limit int, _now float8, after_tenant text, _format int, families text[]
) RETURNS TABLE (run perdure.runs, recovered boolean) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    room int[] := caps;
BEGIN
    PERFORM perdure.sync();
    FOR i IN 1 .. cardinality(agents) LOOP
        IF caps[i] IS NULL THEN
            room[i] := _limit;
        ELSE
            -- Claims of a capped agent take turns, so that each counts the runs of the one before.
            PERFORM pg_advisory_xact_lock(hashtextextended(agents[i], 1));
            room[i] := caps[i] - (SELECT count(*) FROM perdure.runs WHERE status = 'running' AND agent = agents[i]);
        END IF;
    END LOOP;
    PERFORM perdure.wake_due(_now);
    FOR taken IN 1 .. _limit LOOP
        run := perdure.next_ready(agents, room, after_tenant, _format, families);
        IF run.id IS NULL THEN run := perdure.next_ready(agents, room, '', _format, families); END IF;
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

-- It is volatile, so it sees a run that was committed after the claim's statement began.
CREATE FUNCTION perdure.only_event(_tenant text, _id text, _base bigint, _seq bigint)
RETURNS TABLE (seq bigint, kind text, at float8, data bytea, spoken boolean, link bytea) LANGUAGE plpgsql
SET enable_seqscan = off AS $$ BEGIN
    RETURN QUERY SELECT e.seq, e.kind, e.at, e.data, e.spoken, e.link FROM perdure.events e
    WHERE _base = _seq AND e.tenant = _tenant AND e.run_id = _id AND e.seq = _seq;
END $$;

CREATE FUNCTION perdure.reap(_worker text, _now float8) RETURNS int LANGUAGE plpgsql
SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    run record;
    reaped int := 0;
BEGIN
    DELETE FROM perdure.workers WHERE id IN (
        -- Nobody could renew while the server was down, so each has one lease from its start.
        SELECT id FROM perdure.workers WHERE id <> _worker
          AND greatest(expires_at, pg_postmaster_start_time() + make_interval(secs => lease)) < clock_timestamp()
        FOR UPDATE SKIP LOCKED
    );
    FOR run IN SELECT tenant, id, created_at FROM perdure.runs
        WHERE status = 'running' AND worker <> _worker AND worker <> ALL (ARRAY(SELECT id FROM perdure.workers))
        FOR UPDATE SKIP LOCKED
    LOOP
        UPDATE perdure.runs SET epoch = epoch + 1 WHERE tenant = run.tenant AND id = run.id;
        PERFORM perdure.wake(run.tenant, run.id, least(run.created_at, _now));
        reaped := reaped + 1;
    END LOOP;
    RETURN reaped;
END $$;

CREATE FUNCTION perdure.erase(_tenant text, _agent text, _thread text, _before float8, _limit int) RETURNS text[]
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    ids text[];
    run record;
    erased text[] := '{}';
BEGIN
    PERFORM perdure.sync();
    PERFORM pg_advisory_xact_lock(perdure.thread_lock(_tenant, _agent, _thread));
    ids := ARRAY(SELECT id FROM perdure.runs WHERE tenant = _tenant AND agent = _agent AND thread = _thread AND turn >= 0);
    ids := ids || ARRAY(
        SELECT id FROM perdure.runs WHERE tenant = _tenant AND cardinality(lineage) > 1 AND lineage[1] = ANY (ids));
    PERFORM FROM perdure.runs WHERE tenant = _tenant AND id = ANY (ids) ORDER BY id FOR UPDATE;
    PERFORM FROM perdure.runs r WHERE tenant = _tenant AND id = ANY (ids) AND (
        status NOT IN ('completed', 'failed', 'cancelled') OR updated_at >= _before OR EXISTS (
            SELECT FROM perdure.requests q
            WHERE q.tenant = _tenant AND q.lineage[1] = r.lineage[1] AND q.lineage = r.lineage AND q.outcome IS NULL
            OFFSET 0));
    IF FOUND THEN RETURN NULL; END IF;
    FOR run IN SELECT id, agent, thread, lineage FROM perdure.runs WHERE tenant = _tenant AND id = ANY (ids)
        ORDER BY cardinality(lineage) DESC, turn, id LIMIT _limit
    LOOP
        DELETE FROM perdure.runs WHERE tenant = _tenant AND id = run.id;
        DELETE FROM perdure.events WHERE tenant = _tenant AND run_id = run.id;
        DELETE FROM perdure.blobs WHERE tenant = _tenant AND run_id = run.id;
        DELETE FROM perdure.inbox WHERE tenant = _tenant AND agent = run.agent AND thread = run.thread AND run_id = run.id;
        DELETE FROM perdure.requests WHERE tenant = _tenant AND lineage[1] = run.lineage[1] AND lineage = run.lineage;
        INSERT INTO perdure.tombstones VALUES (_tenant, run.id);
        erased := erased || run.id;
    END LOOP;
    RETURN erased;
END $$;
