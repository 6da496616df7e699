-- Shuts out the processes of the first release that are still connected. They know nothing of pauses, recorded
-- policies or restore holds, and would get round them. To its runs, such a worker is one that has lost its lease.
-- Nor can that release start or erase a run, as the table of tombstones changes.
DELETE FROM workers;
UPDATE runs SET epoch = epoch + 1 WHERE status = 'running';

CREATE TRIGGER older_heartbeat BEFORE INSERT ON workers WHEN NEW.format < 2 BEGIN
    SELECT RAISE(ABORT, 'The database was upgraded by a newer Perdure. Stop this process, and upgrade it.');
END;

-- That release inserts a slip without naming the columns, so with one more it can store no schedule or token.
ALTER TABLE slips ADD COLUMN format INTEGER NOT NULL DEFAULT 2;

-- Later releases raise this whenever they change a run's epoch or mail, and that one does not.
-- It is the last column, after those that both backends have.
ALTER TABLE runs ADD COLUMN revision INTEGER NOT NULL DEFAULT 0;

-- So it can claim, resume, cancel, signal and decide nothing. It may only say what came of a `once` call, in a run of
-- its own format. That is a message whose subject is the id of a doubt, which may not have been opened yet.
-- ABORT would make each statement keep a journal of its own. Its whole transaction is rolled back anyway.
CREATE TRIGGER older_change BEFORE UPDATE OF epoch, mail ON runs WHEN NEW.revision = OLD.revision BEGIN
    SELECT RAISE(FAIL, 'The database was upgraded by a newer Perdure. Stop this process, and upgrade it.')
    WHERE NEW.epoch != OLD.epoch OR NEW.format != 1 OR NOT EXISTS (
        SELECT 1 FROM inbox m
        WHERE m.tenant = NEW.tenant AND m.run_id = NEW.id AND m.number = NEW.mail AND m.data IS NOT NULL
          AND m.subject GLOB 'req_*'
          AND NOT EXISTS (SELECT 1 FROM requests r WHERE r.tenant = m.tenant AND r.id = m.subject AND r.kind != 'doubt'));
END;
