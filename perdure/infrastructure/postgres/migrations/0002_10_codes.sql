-- A run that format 1 left failed or blocked has no code here until Perdure has read that from its log.
ALTER TABLE perdure.runs ADD COLUMN code text COLLATE "C" NOT NULL DEFAULT '';

-- These three are as before, with `passed_by` and `code`.
CREATE OR REPLACE FUNCTION perdure.save(run perdure.runs) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    UPDATE perdure.runs SET
        updated_at = run.updated_at, status = run.status, reason = run.reason, seq = run.seq, base = run.base,
        epoch = run.epoch, rank = run.rank, wake_at = run.wake_at, wake_on_start = run.wake_on_start,
        worker = run.worker, last_commit = run.last_commit, passed_by = run.passed_by, code = run.code,
        input_tokens = run.input_tokens, output_tokens = run.output_tokens,
        cache_read_tokens = run.cache_read_tokens, cache_write_tokens = run.cache_write_tokens,
        cost = run.cost, seconds = run.seconds, children = run.children
    WHERE tenant = run.tenant AND id = run.id;
END $$;

CREATE OR REPLACE FUNCTION perdure.moved(run perdure.runs, next jsonb, _at float8) RETURNS perdure.runs
LANGUAGE plpgsql AS $$ BEGIN
    run.status := next->>'status';
    run.reason := next->>'reason';
    run.code := coalesce(next->>'code', '');
    run.epoch := run.epoch + 1;
    run.worker := NULL;
    run.wake_at := (next->>'at')::float8;
    run.wake_on_start := (next->'on_start')::boolean;
    run.passed_by := ARRAY(SELECT jsonb_array_elements_text(next->'passed_by'));
    run.rank := CASE WHEN run.status = 'queued' AND run.wake_at IS NULL AND (run.admitted OR run.turn = 0)
        THEN perdure.rank(run.priority, _at) END;
    RETURN run;
END $$;

CREATE OR REPLACE FUNCTION perdure.wake(_tenant text, _id text, _since float8) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    UPDATE perdure.runs SET
        status = 'queued', reason = '', code = '', rank = perdure.rank(priority, _since), wake_at = NULL,
        wake_on_start = false
    WHERE tenant = _tenant AND id = _id;
END $$;
