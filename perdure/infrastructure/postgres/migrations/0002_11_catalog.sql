-- The kernel's `Catalog`. 0002_07_lookups.sql says how these functions keep to their indexes.

CREATE INDEX run_links_by_tag ON perdure.run_links (name, tenant, created_at, run_id) WHERE kind = 'tag';
CREATE INDEX runs_by_code ON perdure.runs (tenant, code, created_at, id)
    WHERE status IN ('failed', 'blocked') AND length(code) >= 0;
CREATE INDEX runs_by_parent ON perdure.runs (tenant, coalesce(lineage[cardinality(lineage) - 1], ''), created_at, id)
    WHERE length(id) >= 0;

-- Catalog.listed, for one name.
CREATE FUNCTION perdure.listed(
    _tenant text, facet text, _name text, before_at float8, before_id text, since float8, _limit bigint
) RETURNS SETOF perdure.runs LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$ BEGIN
    CASE facet
    WHEN 'tag' THEN
        RETURN QUERY SELECT r.* FROM (
            SELECT run_id FROM perdure.run_links
            WHERE name = _name AND tenant = _tenant AND kind = 'tag'
              AND created_at >= since AND (created_at, run_id) < (before_at, before_id)
            ORDER BY created_at DESC, run_id DESC LIMIT _limit
        ) l, LATERAL (SELECT * FROM perdure.runs WHERE tenant = _tenant AND id = l.run_id OFFSET 0) r;
    WHEN 'caller' THEN
        RETURN QUERY SELECT * FROM perdure.runs
        WHERE tenant = _tenant AND caller = _name
          AND created_at >= since AND (created_at, id) < (before_at, before_id)
        ORDER BY created_at DESC, id DESC LIMIT _limit;
    WHEN 'code' THEN
        RETURN QUERY SELECT * FROM perdure.runs
        WHERE tenant = _tenant AND code = _name AND status IN ('failed', 'blocked') AND length(code) >= 0
          AND created_at >= since AND (created_at, id) < (before_at, before_id)
        ORDER BY created_at DESC, id DESC LIMIT _limit;
    WHEN 'parent' THEN
        RETURN QUERY SELECT * FROM perdure.runs
        WHERE tenant = _tenant AND coalesce(lineage[cardinality(lineage) - 1], '') = _name AND length(id) >= 0
          AND created_at >= since AND (created_at, id) < (before_at, before_id)
        ORDER BY created_at DESC, id DESC LIMIT _limit;
    END CASE;
END $$;

-- Catalog.tagged. It goes from each run to its links, as a tag may have any number of runs.
CREATE FUNCTION perdure.tagged(_tenant text, ids text[], tags text[]) RETURNS SETOF text LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$ BEGIN
    RETURN QUERY SELECT id FROM unnest(ids) id, LATERAL (
        SELECT kind, name FROM perdure.run_links WHERE run_id = id AND tenant = _tenant ORDER BY kind, name OFFSET 0
    ) l WHERE l.kind = 'tag' AND l.name = ANY (tags);
END $$;

-- Catalog.first_from.
CREATE FUNCTION perdure.first_from(_tenant text, _at float8, _id text) RETURNS text LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off SET enable_incremental_sort = off
SET plan_cache_mode = force_generic_plan SET jit = off AS $$ BEGIN
    RETURN (SELECT id FROM perdure.runs
        WHERE tenant = _tenant AND created_at > '-Infinity' AND (created_at, id) >= (_at, _id)
        ORDER BY created_at, id LIMIT 1);
END $$;

-- Catalog.set_codes. The empty string keeps an index by status from being the one that is searched.
CREATE FUNCTION perdure.set_codes(_tenant text, ids text[], epochs bigint[], codes text[]) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE given record;
BEGIN
    FOR given IN SELECT * FROM unnest(ids, epochs, codes) each_run(id, epoch, code) LOOP
        UPDATE perdure.runs SET code = given.code
        WHERE tenant = _tenant AND id = given.id AND epoch = given.epoch AND status || '' IN ('failed', 'blocked');
    END LOOP;
END $$;
