-- A run that format 1 left failed or blocked has no code here until Perdure has read that from its log.
ALTER TABLE runs ADD COLUMN code TEXT NOT NULL DEFAULT '';
