-- Backend.commit. It must answer exactly as perdure/infrastructure/tables.py does.
-- A commit arrives as JSON, in which each payload is a [start, length] in one string of bytes.

CREATE FUNCTION perdure.slice(bytes bytea, span jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE
RETURN substring(bytes FROM (span->0)::int + 1 FOR (span->1)::int);

CREATE FUNCTION perdure.rank(priority int, since float8) RETURNS float8 LANGUAGE sql IMMUTABLE
RETURN since - priority * 60;

-- Whoever changes a thread's queue holds this advisory lock until the transaction ends.
-- Each kind of lock hashes with its own seed: 0 threads, 1 agents, 2 tenants, 3 boards, 4 namespaces, 5 the schema.
CREATE FUNCTION perdure.thread_lock(tenant text, agent text, thread text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended(tenant || chr(10) || agent || chr(10) || thread, 0);

CREATE FUNCTION perdure.last_turn(_tenant text, _agent text, _thread text) RETURNS bigint
LANGUAGE plpgsql AS $$ BEGIN
    RETURN coalesce((SELECT turn FROM perdure.runs
        WHERE tenant = _tenant AND agent = _agent AND thread = _thread AND turn >= 0
        ORDER BY turn DESC LIMIT 1), 0);
END $$;

CREATE FUNCTION perdure.first_unfinished(_tenant text, _agent text, _thread text) RETURNS text
LANGUAGE plpgsql AS $$ BEGIN
    -- With `turn > 0`, runs_by_turn would also fit, and it holds all of the thread's ended runs.
    RETURN (SELECT id FROM perdure.runs
        WHERE tenant = _tenant AND agent = _agent AND thread = _thread AND turn <> 0
          AND status IN ('queued', 'running', 'waiting', 'blocked')
        ORDER BY turn LIMIT 1);
END $$;

CREATE FUNCTION perdure.admit_next(_tenant text, _agent text, _thread text, _at float8) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE _id text := perdure.first_unfinished(_tenant, _agent, _thread);
BEGIN
    IF _id IS NULL THEN RETURN false; END IF;
    UPDATE perdure.runs SET admitted = true, rank = perdure.rank(priority, _at)
    WHERE tenant = _tenant AND id = _id AND NOT admitted;
    RETURN FOUND;
END $$;

CREATE FUNCTION perdure.wake(_tenant text, _id text, _since float8) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    UPDATE perdure.runs
    SET status = 'queued', reason = '', rank = perdure.rank(priority, _since), wake_at = NULL, wake_on_start = false
    WHERE tenant = _tenant AND id = _id;
END $$;

CREATE FUNCTION perdure.id_used(_tenant text, _id text) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN
    RETURN EXISTS (SELECT FROM perdure.runs WHERE tenant = _tenant AND id = _id)
        OR EXISTS (SELECT FROM perdure.tombstones WHERE tenant = _tenant AND run_id = _id);
END $$;

CREATE FUNCTION perdure.judge(c jsonb, run perdure.runs) RETURNS text LANGUAGE plpgsql AS $$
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
        IF run.mail <> (c->'mail')::bigint THEN RETURN 'mail'; END IF;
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

-- An event is [seq, kind, at, spoken, where its data starts, the data's length, the length of the link after it].
CREATE FUNCTION perdure.event_data(bytes bytea, e jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE
RETURN substring(bytes FROM (e->4)::int FOR (e->5)::int);

CREATE FUNCTION perdure.event_link(bytes bytea, e jsonb) RETURNS bytea LANGUAGE sql IMMUTABLE
RETURN substring(bytes FROM (e->4)::int + (e->5)::int FOR (e->6)::int);

CREATE FUNCTION perdure.append(_tenant text, _id text, events jsonb, bytes bytea) RETURNS void
LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO perdure.events
    SELECT _tenant, _id, (e->0)::bigint, e->>1, (e->2)::float8, perdure.event_data(bytes, e), (e->3)::boolean,
        perdure.event_link(bytes, e)
    FROM jsonb_array_elements(events) e;
END $$;

CREATE FUNCTION perdure.start(_tenant text, new jsonb, _at float8, bytes bytea) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _turn bigint := CASE WHEN new ? 'not_before' THEN 0 ELSE perdure.last_turn(_tenant, new->>'agent', new->>'thread') + 1 END;
    _admitted boolean := _turn = 1 OR (_turn > 1 AND perdure.first_unfinished(_tenant, new->>'agent', new->>'thread') IS NULL);
BEGIN
    INSERT INTO perdure.runs (
        tenant, id, agent, thread, lineage, format, priority, created_at, updated_at, turn, admitted, rank, wake_at
    ) VALUES (
        _tenant, new->>'id', new->>'agent', new->>'thread', ARRAY(SELECT jsonb_array_elements_text(new->'lineage')),
        (new->'format')::int, (new->'priority')::int, _at, _at, _turn, _admitted,
        CASE WHEN _admitted THEN perdure.rank((new->'priority')::int, _at) END, (new->'not_before')::float8
    );
    PERFORM perdure.append(_tenant, new->>'id', new->'events', bytes);
    RETURN _admitted;
END $$;

-- An application's open transaction may have enqueued this id. Waiting for it would hold up the whole batch.
CREATE FUNCTION perdure.start_promptly(_tenant text, new jsonb, _at float8, bytes bytea) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$ BEGIN
    RETURN perdure.start(_tenant, new, _at, bytes);
END $$;

-- Spend is [input, output, cache read, cache write, cost, seconds, children]. An unknown cost stays unknown.
CREATE FUNCTION perdure.spent(run perdure.runs, spend jsonb) RETURNS perdure.runs LANGUAGE plpgsql AS $$ BEGIN
    run.input_tokens := run.input_tokens + (spend->0)::bigint;
    run.output_tokens := run.output_tokens + (spend->1)::bigint;
    run.cache_read_tokens := run.cache_read_tokens + (spend->2)::bigint;
    run.cache_write_tokens := run.cache_write_tokens + (spend->3)::bigint;
    run.cost := run.cost + (spend->>4)::float8;
    run.seconds := run.seconds + (spend->5)::float8;
    run.children := run.children + (spend->6)::bigint;
    RETURN run;
END $$;

CREATE FUNCTION perdure.save(run perdure.runs) RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    UPDATE perdure.runs SET
        updated_at = run.updated_at, status = run.status, reason = run.reason, seq = run.seq, base = run.base,
        epoch = run.epoch, rank = run.rank, wake_at = run.wake_at, wake_on_start = run.wake_on_start,
        worker = run.worker, last_commit = run.last_commit,
        input_tokens = run.input_tokens, output_tokens = run.output_tokens,
        cache_read_tokens = run.cache_read_tokens, cache_write_tokens = run.cache_write_tokens,
        cost = run.cost, seconds = run.seconds, children = run.children
    WHERE tenant = run.tenant AND id = run.id;
END $$;

CREATE FUNCTION perdure.moved(run perdure.runs, next jsonb, _at float8) RETURNS perdure.runs
LANGUAGE plpgsql AS $$ BEGIN
    run.status := next->>'status';
    run.reason := next->>'reason';
    run.epoch := run.epoch + 1;
    run.worker := NULL;
    run.wake_at := (next->>'at')::float8;
    run.wake_on_start := (next->'on_start')::boolean;
    run.rank := CASE WHEN run.status = 'queued' AND run.wake_at IS NULL AND (run.admitted OR run.turn = 0)
        THEN perdure.rank(run.priority, _at) END;
    RETURN run;
END $$;

-- Each update of a row steps over the versions that the transaction has already made of it. So messages
-- are counted on the side, and each run is updated once.
CREATE FUNCTION perdure.deliver(_tenant text, messages jsonb, _at float8, bytes bytea) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    added int[] := array_fill(0, ARRAY[jsonb_array_length(messages)]);
    -- The place of a message to each run. An array of ids would be walked from its start at each read.
    places int[] := added;
    target text;
    m record;
    parked boolean;
    woke boolean := false;
BEGIN
    FOR m IN SELECT message, place, slot, run.* FROM (
        SELECT message, place, dense_rank() OVER (ORDER BY message->>'run_id' COLLATE "C")::int AS slot
        FROM jsonb_array_elements(messages) WITH ORDINALITY sent(message, place)
    ) numbered, LATERAL (
        SELECT id, agent, thread, mail FROM perdure.runs WHERE tenant = _tenant AND id = message->>'run_id' FOR UPDATE
    ) run ORDER BY place LOOP
        INSERT INTO perdure.inbox VALUES (
            _tenant, m.agent, m.thread, m.message->>'id', m.id, m.message->>'subject',
            perdure.slice(bytes, m.message->'data'), (m.message->'at')::float8, m.mail + added[m.slot] + 1
        ) ON CONFLICT DO NOTHING;
        IF FOUND THEN added[m.slot] := added[m.slot] + 1; places[m.slot] := m.place; END IF;
    END LOOP;
    FOR i IN 1 .. cardinality(added) LOOP
        CONTINUE WHEN added[i] = 0;
        target := messages->(places[i] - 1)->>'run_id';
        UPDATE perdure.runs SET mail = mail + added[i] WHERE tenant = _tenant AND id = target
        RETURNING status IN ('waiting', 'blocked') OR wake_at IS NOT NULL INTO parked;
        IF parked THEN PERFORM perdure.wake(_tenant, target, _at); woke := true; END IF;
    END LOOP;
    RETURN woke;
END $$;

-- Consume messages, and open and close requests.
CREATE FUNCTION perdure.file(run perdure.runs, c jsonb, bytes bytea) RETURNS void LANGUAGE plpgsql AS $$
DECLARE item jsonb;
BEGIN
    FOR item IN SELECT jsonb_array_elements(c->'consume') LOOP
        UPDATE perdure.inbox SET data = NULL
        WHERE tenant = run.tenant AND agent = run.agent AND thread = run.thread AND id = item->>0 AND run_id = run.id;
    END LOOP;
    FOR item IN SELECT jsonb_array_elements(c->'open') LOOP
        INSERT INTO perdure.requests VALUES (
            run.tenant, item->>'id', ARRAY(SELECT jsonb_array_elements_text(item->'lineage')), item->>'kind',
            item->>'to', (item->'at')::float8, perdure.slice(bytes, item->'data')
        ) ON CONFLICT DO NOTHING;
    END LOOP;
    FOR item IN SELECT jsonb_array_elements(c->'close') LOOP
        UPDATE perdure.requests SET outcome = perdure.slice(bytes, item->'outcome')
        WHERE tenant = run.tenant AND id = item->>'id' AND outcome IS NULL;
    END LOOP;
END $$;

CREATE FUNCTION perdure.apply(c jsonb, bytes bytea, OUT outcome text, OUT counter bigint, OUT woke boolean)
LANGUAGE plpgsql AS $$
DECLARE
    _tenant text := c->>'tenant';
    _id text := c->>'run_id';
    _at float8 := c->'at';
    run perdure.runs;
    payer perdure.runs;
    item jsonb;
BEGIN
    SELECT * INTO run FROM perdure.runs WHERE tenant = _tenant AND id = _id FOR UPDATE;
    outcome := perdure.judge(c, run);
    counter := coalesce(run.mail, 0);
    woke := false;
    IF outcome <> 'applied' THEN RETURN; END IF;

    IF c ? 'start' THEN
        FOR item IN SELECT jsonb_array_elements(c->'start') LOOP
            woke := perdure.start_promptly(_tenant, item, _at, bytes) OR woke;
        END LOOP;
        SELECT * INTO run FROM perdure.runs WHERE tenant = _tenant AND id = _id;
    END IF;
    IF c ? 'fence' THEN run.last_commit := c->>'id'; run.updated_at := _at; END IF;
    IF c ? 'events' THEN
        PERFORM perdure.append(_tenant, _id, c->'events', bytes);
        run.seq := c->'events'->-1->0;
    END IF;
    IF c ? 'base' THEN run.base := c->'base'; END IF;
    IF c ? 'spend' THEN run := perdure.spent(run, c->'spend'); END IF;
    IF c ? 'charge' THEN
        FOR item IN SELECT jsonb_array_elements(c->'charge') LOOP
            SELECT * INTO payer FROM perdure.runs WHERE tenant = _tenant AND id = item->>0 FOR UPDATE;
            PERFORM perdure.save(perdure.spent(payer, c->'spend'));
        END LOOP;
    END IF;
    IF c ?| '{consume,open,close}' THEN PERFORM perdure.file(run, c, bytes); END IF;
    IF c ? 'next' THEN run := perdure.moved(run, c->'next', _at); END IF;
    IF c ?| '{fence,events,base,spend,next}' THEN PERFORM perdure.save(run); END IF;
    IF c ? 'next' THEN
        woke := (run.status IN ('completed', 'failed', 'cancelled') AND perdure.admit_next(_tenant, run.agent, run.thread, _at))
            OR run.rank IS NOT NULL OR woke;
    END IF;
    IF c ? 'deliver' THEN
        woke := perdure.deliver(_tenant, c->'deliver', _at, bytes) OR woke;
        SELECT mail INTO counter FROM perdure.runs WHERE tenant = _tenant AND id = _id;
    END IF;
END $$;

-- Most commits only add events and spend to a run that nothing else in the batch touches, and perhaps end it. One
-- statement applies all of those whose fences hold. It gives their runs' mail counters, by their places in the batch.
CREATE FUNCTION perdure.apply_appends(commits jsonb, bytes bytea) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE counters jsonb;
BEGIN
    WITH moved AS (
        UPDATE perdure.runs r SET
            last_commit = c.id, updated_at = c.at, seq = (c.events->-1->0)::bigint,
            input_tokens = input_tokens + (spend->0)::bigint, output_tokens = output_tokens + (spend->1)::bigint,
            cache_read_tokens = cache_read_tokens + (spend->2)::bigint,
            cache_write_tokens = cache_write_tokens + (spend->3)::bigint,
            cost = cost + (spend->>4)::float8, seconds = seconds + (spend->5)::float8,
            children = children + (spend->6)::bigint,
            status = coalesce(ending->>'status', status), reason = coalesce(ending->>'reason', reason),
            epoch = epoch + (ending IS NOT NULL)::int, worker = CASE WHEN ending IS NULL THEN worker END
        FROM (
            -- Joined by its key, a plan made for a small table could read all of it.
            SELECT (SELECT ctid FROM perdure.runs WHERE tenant = k->>'tenant' AND id = k->>'run_id') AS address,
                place, k->>'id' AS id, (k->'at')::float8 AS at,
                k->'fence' AS fence, (k->'mail')::bigint AS seen, k->'events' AS events, k->'next' AS ending,
                coalesce(k->'spend', '[0,0,0,0,0,0,0]') AS spend
            FROM jsonb_array_elements(commits) WITH ORDINALITY batch(k, place)
            WHERE k->>'routine' IN ('appends', 'ends') OFFSET 0
        ) c
        WHERE r.ctid = c.address
          AND r.epoch = (fence->0)::bigint AND r.seq = (fence->1)::bigint AND r.last_commit <> c.id
          AND (ending IS NULL OR (r.status = 'running' AND r.mail = seen))
        RETURNING place, r.tenant, r.id, r.mail, c.events
    ), logged AS (
        INSERT INTO perdure.events
        SELECT tenant, id, (e->0)::bigint, e->>1, (e->2)::float8, perdure.event_data(bytes, e), (e->3)::boolean,
            perdure.event_link(bytes, e)
        FROM moved, jsonb_array_elements(events) e
    )
    SELECT jsonb_object_agg(place, mail) INTO counters FROM moved;
    RETURN counters;
END $$;

-- The same for starts on fresh threads. Its lock_timeout has the reason of start_promptly's.
CREATE FUNCTION perdure.apply_starts(commits jsonb, bytes bytea) RETURNS jsonb
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
DECLARE counters jsonb;
BEGIN
    WITH asked AS MATERIALIZED (
        SELECT place, k->>'tenant' AS tenant, k->>'run_id' AS id, (k->'at')::float8 AS at, k->'start'->0 AS new
        FROM jsonb_array_elements(commits) WITH ORDINALITY batch(k, place)
        WHERE CASE WHEN k->>'routine' = 'starts' THEN NOT perdure.id_used(k->>'tenant', k->>'run_id') END
    ), started AS (
        INSERT INTO perdure.runs (tenant, id, agent, thread, lineage, format, priority, created_at, updated_at, turn, admitted, rank)
        SELECT tenant, id, new->>'agent', new->>'thread', ARRAY(SELECT jsonb_array_elements_text(new->'lineage')),
            (new->'format')::int, (new->'priority')::int, at, at, 1, true, perdure.rank((new->'priority')::int, at)
        FROM asked
    ), logged AS (
        INSERT INTO perdure.events
        SELECT tenant, id, (e->0)::bigint, e->>1, (e->2)::float8, perdure.event_data(bytes, e), (e->3)::boolean,
            perdure.event_link(bytes, e)
        FROM asked, jsonb_array_elements(new->'events') e
    )
    SELECT jsonb_object_agg(place, 0) INTO counters FROM asked;
    RETURN counters;
END $$;

CREATE FUNCTION perdure.sync() RETURNS void LANGUAGE plpgsql AS $$ BEGIN
    IF current_setting('synchronous_commit') = 'off' THEN PERFORM set_config('synchronous_commit', 'on', true); END IF;
END $$;

-- `touched` has, in order, the [tenant, id] of every run that the commits touch.
-- Plans are kept for a connection's life, and may have been made while the tables were empty.
CREATE FUNCTION perdure.commit(commits jsonb, bytes bytea, touched jsonb)
RETURNS TABLE (outcome text, counter bigint, woke boolean) LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_hashjoin = off SET enable_mergejoin = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$
DECLARE
    applied jsonb := '{}';
    c jsonb;
    verdict record;
BEGIN
    PERFORM perdure.sync();
    -- Threads and then runs, each in one order, so that two batches do not deadlock.
    -- Fresh threads are left out, because the server's table of locks holds only a few thousand.
    IF commits @? '$[*].start' OR commits @? '$[*].next' THEN
        PERFORM pg_advisory_xact_lock(key) FROM (
            SELECT perdure.thread_lock(k->>'tenant', n->>'agent', n->>'thread') AS key
            FROM jsonb_array_elements(commits) k, jsonb_array_elements(k->'start') n WHERE NOT n ?| '{not_before,fresh}'
            UNION
            SELECT (SELECT perdure.thread_lock(tenant, agent, thread) FROM perdure.runs
                    WHERE tenant = k->>'tenant' AND id = k->>'run_id')
            FROM jsonb_array_elements(commits) k WHERE k ? 'next' AND k->'next'->>'status' NOT IN ('waiting', 'blocked')
            ORDER BY 1
        ) threads;
    END IF;
    IF jsonb_array_length(touched) > 1 THEN
        PERFORM FROM jsonb_array_elements(touched) t,
            LATERAL (SELECT FROM perdure.runs r WHERE r.tenant = t->>0 AND r.id = t->>1 FOR UPDATE) locked;
    END IF;
    IF commits @? '$[*] ? (@.routine != "starts")' THEN
        applied := coalesce(perdure.apply_appends(commits, bytes), '{}');
    END IF;
    IF commits @? '$[*] ? (@.routine == "starts")' THEN
        applied := applied || coalesce(perdure.apply_starts(commits, bytes), '{}');
    END IF;
    FOR place IN 1 .. jsonb_array_length(commits) LOOP
        c := commits->(place - 1);
        IF applied ? place::text THEN
            outcome := 'applied'; counter := applied->place::text; woke := c ? 'start';
            IF c ? 'next' THEN
                SELECT perdure.admit_next(tenant, agent, thread, (c->'at')::float8) INTO woke
                FROM perdure.runs WHERE tenant = c->>'tenant' AND id = c->>'run_id';
            END IF;
        ELSE
            verdict := perdure.apply(c, bytes);
            outcome := verdict.outcome; counter := verdict.counter; woke := verdict.woke;
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;

-- Start a delayed run inside the application's transaction, which may be long, so it takes no thread's lock.
-- If the id is in use, it gives what that run was started with instead.
CREATE FUNCTION perdure.enqueue(c jsonb, bytes bytea, blob_key text, blob bytea)
RETURNS TABLE (its_agent text, its_thread text, its_first bytea, its_blob bytea) LANGUAGE plpgsql
SET enable_seqscan = off SET jit = off AS $$
DECLARE
    _tenant text := c->>'tenant';
    _id text := c->>'run_id';
BEGIN
    IF NOT perdure.id_used(_tenant, _id) THEN
        BEGIN
            PERFORM perdure.start(_tenant, c->'start'->0, (c->'at')::float8, bytes);
            INSERT INTO perdure.blobs SELECT _tenant, _id, blob_key, blob WHERE blob IS NOT NULL;
            RETURN;
        EXCEPTION WHEN unique_violation THEN
            IF NOT perdure.id_used(_tenant, _id) THEN
                RAISE serialization_failure USING MESSAGE = 'Another transaction has just started this run. Try again.';
            END IF;
        END;
    END IF;
    RETURN QUERY SELECT r.agent::text, r.thread::text, e.data, b.data FROM (SELECT) always
        LEFT JOIN perdure.runs r ON r.tenant = _tenant AND r.id = _id
        LEFT JOIN perdure.events e ON e.tenant = _tenant AND e.run_id = _id AND e.seq = 1
        LEFT JOIN perdure.blobs b ON b.tenant = _tenant AND b.run_id = _id AND position(b.key::bytea IN e.data) > 0;
END $$;
