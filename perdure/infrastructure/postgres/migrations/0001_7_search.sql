CREATE TABLE perdure.passages (
    tenant text COLLATE "C" NOT NULL,
    space text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    source text COLLATE "C" NOT NULL,
    version text COLLATE "C" NOT NULL,
    model text COLLATE "C" NOT NULL,
    metadata jsonb NOT NULL,
    text text NOT NULL,
    -- With the id first, no plan made for an empty table takes another index to find one passage.
    PRIMARY KEY (id, tenant, space)
);
CREATE INDEX passages_by_source ON perdure.passages (tenant, space, source);
CREATE INDEX passages_by_model ON perdure.passages (tenant, space, model);

CREATE TABLE perdure.postings (
    tenant text COLLATE "C" NOT NULL,
    space text COLLATE "C" NOT NULL,
    term text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    weight float8 NOT NULL,
    PRIMARY KEY (term, tenant, space, id) INCLUDE (weight)
);
CREATE INDEX postings_by_passage ON perdure.postings (id, tenant, space);

-- A plain array needs no extension. Where there is pgvector, an HNSW index is made over its cast.
CREATE TABLE perdure.vectors (
    tenant text COLLATE "C" NOT NULL,
    space text COLLATE "C" NOT NULL,
    id text COLLATE "C" NOT NULL,
    model text COLLATE "C" NOT NULL,
    metadata jsonb NOT NULL,
    embedding real[] NOT NULL,
    PRIMARY KEY (tenant, space, id)
);

-- Deletes `ids` and the passages of `_source`, and inserts `added`. Writers to one namespace take turns.
CREATE FUNCTION perdure.write_passages(_tenant text, _space text, _source text, ids text[], added jsonb)
RETURNS void LANGUAGE plpgsql SET plan_cache_mode = force_custom_plan SET jit = off AS $$ BEGIN
    PERFORM perdure.sync();
    PERFORM pg_advisory_xact_lock(hashtextextended(_tenant || '/' || _space, 4));
    ids := ids || ARRAY(
        SELECT id FROM perdure.passages WHERE tenant = _tenant AND space = _space AND source = _source);
    DELETE FROM perdure.postings WHERE tenant = _tenant AND space = _space AND id = ANY(ids);
    DELETE FROM perdure.passages WHERE tenant = _tenant AND space = _space AND id = ANY(ids);
    INSERT INTO perdure.passages SELECT _tenant, _space, id, source, version, '', metadata, text
    FROM jsonb_to_recordset(added) AS p(id text, source text, version text, metadata jsonb, text text);
    INSERT INTO perdure.postings SELECT _tenant, _space, key, id, value::float8
    FROM jsonb_to_recordset(added) AS p(id text, terms jsonb), jsonb_each(terms);
END $$;
