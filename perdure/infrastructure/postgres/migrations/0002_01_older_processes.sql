-- Shuts out the processes of the first release that are still connected. They know nothing of pauses, recorded
-- policies or restore holds, and would get round them. To its runs, such a worker is one that has lost its lease.

-- In the order in which `reap` locks them, so that a live worker does not deadlock with this migration.
DO $$ BEGIN LOCK perdure.workers, perdure.runs; END $$;

-- With no row in `workers`, their runs are taken over at once. The new epoch stops a commit that is under way.
DELETE FROM perdure.workers;
UPDATE perdure.runs SET epoch = epoch + 1 WHERE status = 'running';

-- That release turns this SQLSTATE into a ConfigError, and does not try again.
CREATE FUNCTION perdure.refuse_older_process() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    RAISE insufficient_privilege
    USING MESSAGE = 'The database was upgraded by a newer Perdure. Stop this process, and upgrade it';
END $$;

CREATE FUNCTION perdure.refuse_older_heartbeat() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM perdure.refuse_older_process();
    RETURN NULL;
END $$;
CREATE TRIGGER older_heartbeat BEFORE INSERT ON perdure.workers FOR EACH ROW WHEN (NEW.format < 2)
EXECUTE FUNCTION perdure.refuse_older_heartbeat();

-- This release writes through `commit_batch` and `write_slip`. So whoever calls `commit` or `put_slip` is of the first.
ALTER FUNCTION perdure.put_slip RENAME TO write_slip;

CREATE FUNCTION perdure.put_slip(text, text, text, text, bytea, float8, text) RETURNS boolean
LANGUAGE plpgsql AS $$ BEGIN
    PERFORM perdure.refuse_older_process();
    RETURN false;
END $$;

-- Whether a commit only says what came of a `once` call, in a run whose format the first release can write.
-- The doubt that it settles may not have been opened yet.
CREATE FUNCTION perdure.only_settles_doubt(c jsonb) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
    RETURN c ? 'close' AND NOT c ?| '{start,events,open,next}'
        AND EXISTS (SELECT FROM perdure.runs WHERE tenant = c->>'tenant' AND id = c->>'run_id' AND format = 1)
        AND NOT EXISTS (
            SELECT FROM jsonb_array_elements(c->'close') closed, perdure.requests
            WHERE tenant = c->>'tenant' AND id = closed->>'id' AND kind <> 'doubt');
END $$;

-- A worker that hears 'stale' lets its `once` calls finish, and sends their results. So nobody has to be asked.
-- A fence with the present epoch is a client's, as when it cancels or resumes. Told 'stale', it would try for ever.
CREATE OR REPLACE FUNCTION perdure.commit(commits jsonb, bytes bytea, touched jsonb)
RETURNS TABLE (outcome text, counter bigint, woke boolean) LANGUAGE plpgsql AS $$
DECLARE c jsonb;
BEGIN
    FOR c IN SELECT jsonb_array_elements(commits) LOOP
        IF c ? 'fence' AND NOT EXISTS (
            SELECT FROM perdure.runs WHERE tenant = c->>'tenant' AND id = c->>'run_id' AND epoch = (c->'fence'->0)::bigint
        ) THEN
            RETURN QUERY SELECT 'stale', 0::bigint, false;
        ELSIF perdure.only_settles_doubt(c) THEN
            RETURN QUERY SELECT * FROM perdure.commit_batch(jsonb_build_array(c), bytes, '[]');
        ELSE
            PERFORM perdure.refuse_older_process();
        END IF;
    END LOOP;
END $$;
