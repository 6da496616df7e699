-- A claim skips the runs that its worker has passed on (0002_7_passing_on.sql): it gives `_worker` to
-- next_ready, and has `_worker <> ALL (passed_by)` in its last statement.
CREATE OR REPLACE FUNCTION perdure.claim(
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
