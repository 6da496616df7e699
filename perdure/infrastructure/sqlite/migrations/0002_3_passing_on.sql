-- The workers that have left a run to others, each followed by a line feed.
ALTER TABLE runs ADD COLUMN passed_by TEXT NOT NULL DEFAULT '';
CREATE INDEX runs_passed_on ON runs (agent) WHERE rank IS NOT NULL AND passed_by != '';
