-- Commit.overlooked, which arrives as [prefix, the subjects that count all the same].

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
