-- Looking runs up by thread, tree, status and agent.
--
-- To the planner, a table that was last analysed with one run in it is read as cheaply through one index as through
-- another, and a connection keeps that plan as the table grows. So each function here turns sorting off, and each
-- query asks for an order that only the index meant for it has.

-- Their conditions are always true. Only a query that repeats one can use its index.
CREATE INDEX runs_by_status ON perdure.runs (tenant, status, created_at, id) WHERE length(status) >= 0;
CREATE INDEX runs_by_agent ON perdure.runs (tenant, agent, status, created_at, id) WHERE length(agent) >= 0;
-- Roots (1) lie apart from children (2), so that listing a user's threads reads none of their children.
DROP INDEX perdure.runs_by_thread;
CREATE INDEX runs_by_thread ON perdure.runs (tenant, least(cardinality(lineage), 2), thread, agent, created_at, id)
    WHERE length(thread) >= 0;

ALTER FUNCTION perdure.last_turn SET enable_sort = off;
ALTER FUNCTION perdure.first_unfinished SET enable_sort = off;

-- Whether a run passes those filters of Supervisor.find that an index may not have applied.
CREATE FUNCTION perdure.matches(run perdure.runs, statuses text[], _agent text, prefix text, latest boolean)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$ BEGIN
    IF run.status <> ALL (statuses) OR run.agent <> _agent THEN RETURN false; END IF;
    IF prefix IS NOT NULL AND NOT (cardinality(run.lineage) = 1 AND starts_with(run.thread, prefix)) THEN
        RETURN false;
    END IF;
    IF NOT latest THEN RETURN true; END IF;
    PERFORM FROM perdure.runs
    WHERE tenant = run.tenant AND least(cardinality(lineage), 2) = 1 AND thread = run.thread AND agent = run.agent
      AND (created_at, id) > (run.created_at, run.id) AND length(thread) >= 0
    ORDER BY created_at, id LIMIT 1;
    RETURN NOT FOUND;
END $$;

-- Supervisor.find. It gives the newest `_limit` matching runs among others that match, in no order.
-- `last_thread` is the last name that begins with `prefix`.
CREATE FUNCTION perdure.find_runs(
    _tenant text, statuses text[], _agent text, _thread text, prefix text, last_thread text, latest boolean,
    after_id text, _limit bigint
) RETURNS SETOF perdure.runs LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    after_at float8 := 'Infinity';
    deepest int := CASE WHEN prefix IS NULL THEN 2 ELSE 1 END;
    _status text;
BEGIN
    IF after_id IS NULL THEN
        after_id := '';
    ELSE
        SELECT created_at INTO after_at FROM perdure.runs WHERE tenant = _tenant AND id = after_id;
        IF NOT FOUND THEN RETURN; END IF;
    END IF;
    IF _thread IS NOT NULL AND _agent IS NOT NULL AND statuses <@ '{queued,running,waiting,blocked}' THEN
        RETURN QUERY SELECT * FROM perdure.runs r
        WHERE tenant = _tenant AND agent = _agent AND thread = _thread
          AND status IN ('queued', 'running', 'waiting', 'blocked')
          AND (created_at, id) < (after_at, after_id) AND perdure.matches(r, statuses, _agent, prefix, latest)
        ORDER BY turn;
    ELSIF _thread IS NOT NULL AND _agent IS NOT NULL THEN
        FOR depth IN 1 .. deepest LOOP
            RETURN QUERY SELECT * FROM perdure.runs r
            WHERE tenant = _tenant AND least(cardinality(lineage), 2) = depth AND thread = _thread AND agent = _agent
              AND length(thread) >= 0
              AND (created_at, id) < (after_at, after_id) AND perdure.matches(r, statuses, _agent, prefix, latest)
            ORDER BY created_at DESC, id DESC LIMIT _limit;
        END LOOP;
    ELSIF _thread IS NOT NULL OR prefix <> '' THEN
        FOR depth IN 1 .. deepest LOOP
            RETURN QUERY SELECT * FROM perdure.runs r
            WHERE tenant = _tenant AND least(cardinality(lineage), 2) = depth AND length(thread) >= 0
              AND thread BETWEEN coalesce(_thread, prefix) AND coalesce(_thread, last_thread)
              AND (created_at, id) < (after_at, after_id) AND perdure.matches(r, statuses, _agent, prefix, latest)
            ORDER BY thread, agent, created_at, id;
        END LOOP;
    ELSIF _agent IS NOT NULL THEN
        FOREACH _status IN ARRAY statuses LOOP
            RETURN QUERY SELECT * FROM perdure.runs r
            WHERE tenant = _tenant AND agent = _agent AND status = _status AND length(agent) >= 0
              AND (created_at, id) < (after_at, after_id) AND perdure.matches(r, statuses, _agent, prefix, latest)
            ORDER BY created_at DESC, id DESC LIMIT _limit;
        END LOOP;
    ELSIF statuses @> '{queued,running,waiting,blocked,completed,failed,cancelled}' THEN
        RETURN QUERY SELECT * FROM perdure.runs r
        WHERE tenant = _tenant AND created_at > '-Infinity'
          AND (created_at, id) < (after_at, after_id) AND perdure.matches(r, statuses, _agent, prefix, latest)
        ORDER BY created_at DESC, id DESC LIMIT _limit;
    ELSE
        FOREACH _status IN ARRAY statuses LOOP
            RETURN QUERY SELECT * FROM perdure.runs r
            WHERE tenant = _tenant AND status = _status AND length(status) >= 0
              AND (created_at, id) < (after_at, after_id) AND perdure.matches(r, statuses, _agent, prefix, latest)
            ORDER BY created_at DESC, id DESC LIMIT _limit;
        END LOOP;
    END IF;
END $$;

-- Supervisor.beneath, for a lineage that is not empty.
CREATE FUNCTION perdure.unfinished_beneath(_tenant text, above text[], _limit bigint) RETURNS SETOF perdure.runs
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$ BEGIN
    RETURN QUERY SELECT * FROM perdure.runs
    WHERE tenant = _tenant AND cardinality(lineage) > 1 AND status IN ('queued', 'running', 'waiting', 'blocked')
      AND lineage[1] = above[1] AND cardinality(lineage) > cardinality(above) AND lineage[:cardinality(above)] = above
    ORDER BY cardinality(lineage), id LIMIT _limit;
END $$;

-- HistoryProvider.read. An incremental sort is left on, to order each run's events without reading further runs.
CREATE FUNCTION perdure.history(_tenant text, _agent text, _thread text, _turn bigint, _seq bigint, _limit bigint)
RETURNS TABLE (seq bigint, kind text, at float8, data bytea, spoken boolean, link bytea, run_id text, turn bigint)
LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT e.*, r.id, r.turn FROM (
        SELECT id, turn, seq FROM perdure.runs
        WHERE tenant = _tenant AND agent = _agent AND thread = _thread AND turn >= 0 AND turn <= _turn AND admitted
        ORDER BY turn DESC
    ) r, LATERAL (
        SELECT seq, kind, at, data, spoken, link FROM perdure.events
        WHERE tenant = _tenant AND run_id = r.id AND spoken
          AND seq <= CASE r.turn WHEN _turn THEN _seq - 1 ELSE r.seq END
        ORDER BY seq DESC LIMIT _limit
    ) e ORDER BY r.turn DESC, e.seq DESC LIMIT _limit;
END $$;

-- Inbox.unread.
CREATE FUNCTION perdure.unread(_tenant text, _run_id text, after_number bigint, _limit bigint)
RETURNS SETOF perdure.inbox LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$ BEGIN
    RETURN QUERY SELECT * FROM perdure.inbox
    WHERE tenant = _tenant AND run_id = _run_id AND number > after_number AND data IS NOT NULL
    ORDER BY number LIMIT _limit;
END $$;

-- Erasure.tenants. It steps from one tenant to the next in an index, and reads none of their other runs.
CREATE FUNCTION perdure.tenants(after_name text, _limit bigint) RETURNS SETOF text LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$ BEGIN
    WHILE _limit > 0 LOOP
        SELECT tenant INTO after_name FROM perdure.runs WHERE tenant > after_name ORDER BY tenant LIMIT 1;
        EXIT WHEN NOT FOUND;
        RETURN NEXT after_name;
        _limit := _limit - 1;
    END LOOP;
END $$;
