CREATE TABLE perdure.edges (
    tenant text COLLATE "C" NOT NULL,
    scope text COLLATE "C" NOT NULL,
    subject text COLLATE "C" NOT NULL,
    relation text COLLATE "C" NOT NULL,
    object text COLLATE "C" NOT NULL,
    PRIMARY KEY (tenant, scope, subject, relation, object)
);
CREATE INDEX edges_by_object ON perdure.edges (tenant, scope, object);

CREATE TABLE perdure.tasks (
    tenant text COLLATE "C" NOT NULL,
    agent text COLLATE "C" NOT NULL,
    thread text COLLATE "C" NOT NULL,
    id int NOT NULL,
    run_id text COLLATE "C" NOT NULL,
    key text NOT NULL,
    title text NOT NULL,
    status text NOT NULL,
    PRIMARY KEY (tenant, agent, thread, id)
);
CREATE INDEX tasks_by_run ON perdure.tasks (run_id, tenant);

-- TaskStore.add. The lock is the board's, because a model adds many tasks at once.
CREATE FUNCTION perdure.add_task(
    _tenant text, _agent text, _thread text, _run_id text, _key text, _title text, most int
) RETURNS int LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE same int; unfinished int; following int;
BEGIN
    PERFORM perdure.sync(), pg_advisory_xact_lock(hashtextextended(concat_ws(E'\n', _tenant, _agent, _thread), 3));
    SELECT max(id) FILTER (WHERE key = _key), count(*) FILTER (WHERE status IN ('todo', 'doing')), coalesce(max(id), 0) + 1
    INTO same, unfinished, following FROM perdure.tasks WHERE tenant = _tenant AND agent = _agent AND thread = _thread;
    IF same IS NOT NULL OR unfinished >= most THEN RETURN same; END IF;
    INSERT INTO perdure.tasks VALUES (_tenant, _agent, _thread, following, _run_id, _key, _title, 'todo');
    RETURN following;
END $$;

CREATE FUNCTION perdure.erase_tasks() RETURNS trigger LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$ BEGIN
    DELETE FROM perdure.tasks WHERE tenant = OLD.tenant AND run_id = OLD.id;
    RETURN NULL;
END $$;
CREATE TRIGGER erase_tasks AFTER DELETE ON perdure.runs FOR EACH ROW EXECUTE FUNCTION perdure.erase_tasks();
