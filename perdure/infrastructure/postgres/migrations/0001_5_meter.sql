CREATE TABLE perdure.counters (
    tenant text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    total float8 NOT NULL,
    expires float8 NOT NULL,
    PRIMARY KEY (tenant, key)
) WITH (fillfactor = 50);
CREATE INDEX counters_by_end ON perdure.counters (expires);

-- Meter.length. Each order is that of the index which holds only the rows to count.
CREATE FUNCTION perdure.backlog(_tenant text, backlog jsonb, most bigint) RETURNS bigint
LANGUAGE plpgsql SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    _agent text := backlog->>'agent';
    _thread text := backlog->>'thread';
    _run_id text := backlog->>'run_id';
    prefixes text[] := ARRAY(SELECT jsonb_array_elements_text(backlog->'prefixes'));
BEGIN
    IF _run_id IS NOT NULL THEN
        RETURN (SELECT count(*) FROM (SELECT FROM perdure.inbox
            WHERE tenant = _tenant AND run_id = _run_id AND data IS NOT NULL AND subject ^@ ANY (prefixes)
            ORDER BY number LIMIT most) unread);
    ELSIF _thread IS NOT NULL THEN
        RETURN (SELECT count(*) FROM (SELECT FROM perdure.runs
            WHERE tenant = _tenant AND agent = _agent AND thread = _thread
              AND status IN ('queued', 'running', 'waiting', 'blocked')
            ORDER BY turn LIMIT most) unfinished);
    END IF;
    RETURN (SELECT count(*) FROM (SELECT FROM perdure.runs
        WHERE tenant = _tenant AND status IN ('queued', 'running', 'waiting', 'blocked')
        ORDER BY agent, thread, turn LIMIT most) unfinished);
END $$;

-- Meter.add. It gives a row only for a charge that does not fit.
CREATE FUNCTION perdure.charge(_tenant text, charges jsonb, _now float8, sweep int)
RETURNS TABLE (place int, ends float8) LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    charge jsonb;
    counter perdure.counters;
    changed perdure.counters[] := '{}';
    most float8;
    queued bigint;
BEGIN
    -- The tenant's lock must not be held over a flush. The commit of the run that follows flushes this too.
    PERFORM set_config('synchronous_commit', 'off', true);
    PERFORM pg_advisory_xact_lock(hashtextextended(_tenant, 2));
    FOR charge IN SELECT jsonb_array_elements(charges) LOOP
        SELECT * INTO counter FROM perdure.counters WHERE tenant = _tenant AND key = charge->>'key';
        IF NOT FOUND OR counter.expires <= _now THEN
            counter := (_tenant, charge->>'key', 0::float8, (charge->>'expires')::float8);
        END IF;
        counter.total := counter.total + (charge->>'amount')::float8;
        most := charge->>'limit';
        queued := 0;
        IF charge->>'backlog' IS NOT NULL THEN
            queued := perdure.backlog(_tenant, charge->'backlog', ceil(most)::bigint);
        END IF;
        IF counter.total + queued > most THEN
            RETURN QUERY SELECT cardinality(changed), counter.expires;
            RETURN;
        END IF;
        changed := changed || counter;
    END LOOP;
    FOREACH counter IN ARRAY changed LOOP
        IF counter.total > 0 THEN
            INSERT INTO perdure.counters VALUES (counter.*)
            ON CONFLICT (tenant, key) DO UPDATE SET total = excluded.total, expires = excluded.expires;
        ELSE
            DELETE FROM perdure.counters WHERE tenant = _tenant AND key = counter.key;
        END IF;
    END LOOP;
    -- Last, and past locked rows, so that it never waits while it holds another tenant's.
    DELETE FROM perdure.counters WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM perdure.counters WHERE expires <= _now ORDER BY expires LIMIT sweep FOR UPDATE SKIP LOCKED));
END $$;
