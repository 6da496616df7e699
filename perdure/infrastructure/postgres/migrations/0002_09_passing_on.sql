-- The kernel's `Routing`: a run is kept from the workers that have left it to others.

ALTER TABLE perdure.runs ADD COLUMN passed_by text[] COLLATE "C" NOT NULL DEFAULT '{}';
CREATE INDEX runs_passed_on ON perdure.runs (agent) WHERE rank IS NOT NULL AND passed_by <> '{}';

-- It is called again and again, so it waits for no row.
CREATE FUNCTION perdure.readmit(_worker text, _agent text, others text[]) RETURNS void LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE run record;
BEGIN
    FOR run IN SELECT tenant, id FROM perdure.runs
        WHERE agent = _agent AND rank IS NOT NULL AND passed_by <> '{}' AND passed_by @> (others || _worker)
        FOR UPDATE SKIP LOCKED
    LOOP
        UPDATE perdure.runs SET passed_by = array_remove(passed_by, _worker) WHERE tenant = run.tenant AND id = run.id;
    END LOOP;
END $$;

DROP FUNCTION perdure.next_ready;
CREATE FUNCTION perdure.next_ready(
    agents text[], room int[], after_tenant text, _format int, families text[], _worker text
) RETURNS perdure.runs LANGUAGE plpgsql AS $$
DECLARE run perdure.runs;
BEGIN
    SELECT first.* INTO run FROM unnest(agents, room) AS mine(agent, free), LATERAL (
        SELECT * FROM perdure.runs r
        WHERE r.agent = mine.agent AND r.tenant > after_tenant AND r.rank IS NOT NULL AND r.format <= _format
          AND _worker <> ALL (r.passed_by)
          AND (families IS NULL OR r.passed_by <> '{}'
            OR r.tenant || chr(10) || split_part(r.thread, ' > ', 1) = ANY (families))
        ORDER BY r.tenant, r.rank, r.id LIMIT 1 FOR UPDATE SKIP LOCKED
    ) first WHERE mine.free > 0 ORDER BY first.tenant, first.rank, first.id LIMIT 1;
    RETURN run;
END $$;
