-- How to see that all of a worker's connections are gone: the advisory lock that each of them holds, and the
-- server on which they hold it, known by the time of its start. A worker behind a pooler has no key.
ALTER TABLE perdure.workers ADD COLUMN lock_key bigint, ADD COLUMN server_started_at timestamptz;
