-- The columns are those of Notice. One that has been delivered stays, so that its news is not told again.
CREATE TABLE notices (
    tenant TEXT NOT NULL,
    run_id TEXT NOT NULL,
    id TEXT NOT NULL,
    audience TEXT NOT NULL,
    agent TEXT NOT NULL,
    kind TEXT NOT NULL,
    code TEXT NOT NULL,
    seq INTEGER NOT NULL,
    at REAL NOT NULL,
    due REAL,
    attempts INTEGER NOT NULL,
    PRIMARY KEY (tenant, run_id, id, audience)
);
CREATE INDEX notices_due ON notices (audience, due, tenant, run_id, id) WHERE due IS NOT NULL;
CREATE INDEX notices_by_age ON notices (at);
CREATE TRIGGER erase_notices AFTER DELETE ON runs BEGIN
    DELETE FROM notices WHERE tenant = OLD.tenant AND run_id = OLD.id;
END;

CREATE TABLE totals (
    name TEXT NOT NULL,
    agent TEXT NOT NULL,
    label TEXT NOT NULL,
    value REAL NOT NULL,
    PRIMARY KEY (name, agent, label)
) WITHOUT ROWID;

CREATE INDEX runs_blocked ON runs (tenant) WHERE status = 'blocked';
