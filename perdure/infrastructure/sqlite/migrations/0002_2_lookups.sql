CREATE INDEX runs_by_status ON runs (tenant, status, created_at, id);
CREATE INDEX runs_by_agent ON runs (tenant, agent, status, created_at, id);
-- runs_by_thread has the roots, so that listing a user's threads reads none of their children.
CREATE INDEX runs_by_child_thread ON runs (tenant, thread, agent, created_at, id) WHERE lineage != id || char(10);
CREATE INDEX runs_timed_by_tenant ON runs (tenant, wake_at, id) WHERE wake_at IS NOT NULL;
