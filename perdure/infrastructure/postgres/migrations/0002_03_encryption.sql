-- Sealing. The keyring is a slip, whose stamp begins with its mark and its key's id.
-- The triggers that refuse other writers are made by sealing, so a database with no key pays nothing for them.

CREATE FUNCTION perdure.refuse_unsealed() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE SQLSTATE '57K01' USING MESSAGE = 'The database is sealed with an encryption_key that this process lacks.';
END $$;

CREATE FUNCTION perdure.refuse_keyless_claim() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    PERFORM FROM perdure.workers WHERE id = NEW.worker AND TG_ARGV[0] = ANY (agents);
    IF FOUND THEN RETURN NULL; END IF;
    RAISE SQLSTATE '57K01' USING MESSAGE = 'The database is sealed with an encryption_key that this process lacks.';
END $$;

-- Makes the triggers fit the stored keyring. Only the tables' owner may make triggers, so it runs as that role.
-- It takes no argument, so all that a caller can do with it is what the keyring already says.
CREATE FUNCTION perdure.guard() RETURNS void LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    _stamp text := (SELECT stamp FROM perdure.slips WHERE (tenant, shelf, key) = ('', 'encryption', 'keyring'));
    mark text := split_part(_stamp, ' ', 1);
    key_id text := split_part(_stamp, ' ', 2);
    guard record;
BEGIN
    IF _stamp IS NULL THEN RETURN; END IF;
    FOR guard IN SELECT * FROM (VALUES
        -- In the order in which a commit locks them.
        ('runs', 'reason', 'UPDATE OF reason', 'NEW.reason <> '''' AND NEW.reason <> OLD.reason'),
        ('run_links', 'name', 'INSERT', 'NEW.kind = ''tag'''),
        ('events', 'data', 'INSERT', 'true'),
        ('inbox', 'data', 'INSERT', 'true'),
        ('requests', 'data', 'INSERT', 'true'),
        ('requests', 'outcome', 'UPDATE OF outcome', 'true'),
        ('blobs', 'data', 'INSERT', 'true'),
        ('slips', 'data', 'INSERT OR UPDATE OF data', 'NEW.shelf <> ''encryption'''),
        ('tasks', 'title', 'INSERT', 'true'),
        ('passages', 'text', 'INSERT', 'true'),
        ('vectors', 'id', 'INSERT', 'true'),
        ('edges', 'relation', 'INSERT', 'true')
    ) guards(name, content, writes, condition) LOOP
        EXECUTE format(
            'CREATE OR REPLACE TRIGGER %I BEFORE %s ON perdure.%I FOR EACH ROW
             WHEN (%s AND substr(NEW.%I, 1, %s) <> %L) EXECUTE FUNCTION perdure.refuse_unsealed()',
            'sealed_' || guard.content, guard.writes, guard.name, guard.condition, guard.content, length(mark), mark);
    END LOOP;
    EXECUTE format(
        'CREATE OR REPLACE TRIGGER sealed_heartbeat BEFORE INSERT ON perdure.workers FOR EACH ROW
         WHEN (%L <> ALL (NEW.agents)) EXECUTE FUNCTION perdure.refuse_unsealed()', key_id);
    EXECUTE format(
        'CREATE OR REPLACE TRIGGER sealed_claim AFTER UPDATE OF status ON perdure.runs FOR EACH ROW
         WHEN (NEW.status = ''running'' AND OLD.status <> ''running'')
         EXECUTE FUNCTION perdure.refuse_keyless_claim(%L)', key_id);
END $$;

-- Making a trigger waits for the table's writers, and others queue behind it. So it soon gives up, and is tried
-- again. That is sooner than the server looks for deadlocks, so no other transaction is ever the victim of one.
CREATE FUNCTION perdure.seal(_stamp text, _data bytea, replacing text) RETURNS boolean LANGUAGE plpgsql
SET lock_timeout = '300ms' AS $$ BEGIN
    IF NOT perdure.write_slip('', 'encryption', 'keyring', _stamp, _data, NULL, replacing) THEN RETURN false; END IF;
    IF split_part(_stamp, ' ', 1) IS DISTINCT FROM split_part(replacing, ' ', 1) THEN PERFORM perdure.guard(); END IF;
    RETURN true;
END $$;

-- For `enqueue`. The lock, which its insert would take anyway, keeps the mark from changing before that insert.
CREATE FUNCTION perdure.held_keyring() RETURNS TABLE (its_stamp text, its_data bytea) LANGUAGE plpgsql AS $$ BEGIN
    LOCK perdure.runs IN ROW EXCLUSIVE MODE;
    RETURN QUERY SELECT stamp, data FROM perdure.slips WHERE (tenant, shelf, key) = ('', 'encryption', 'keyring');
END $$;
