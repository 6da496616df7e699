CREATE INDEX runs_by_code ON runs (tenant, code, created_at, id) WHERE status IN ('failed', 'blocked');
-- By the parent's lineage, which is empty for a root. A query must spell this expression the same way.
CREATE INDEX runs_by_parent ON runs (tenant, substr(lineage, 1, length(lineage) - length(id) - 1), created_at, id);
