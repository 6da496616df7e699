-- Shuts out the workers of the first release that are still connected. They know nothing of pauses, recorded
-- policies or restore holds, and would get round them. To its runs, such a worker is one that has lost its lease.
-- Nor can that release start a run, as the table of tombstones changes.
DELETE FROM workers;
UPDATE runs SET epoch = epoch + 1 WHERE status = 'running';

CREATE TRIGGER older_heartbeat BEFORE INSERT ON workers WHEN NEW.format < 2 BEGIN
    SELECT RAISE(ABORT, 'The database was upgraded by a newer Perdure. Stop this process, and upgrade it.');
END;

-- Such a worker claims only runs of format 1, and can have no heartbeat.
CREATE TRIGGER older_claim BEFORE UPDATE OF status ON runs
WHEN NEW.format < 2 AND NEW.status = 'running' AND NEW.worker NOT IN (SELECT id FROM workers) BEGIN
    SELECT RAISE(ABORT, 'This worker has no lease. If a newer Perdure has upgraded the database, stop it and upgrade it.');
END;
