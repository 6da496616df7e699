"""`postgresql://`: any number of workers on any number of machines. It needs the `postgres` extra.

`backend.PostgresBackend` is the way in. Nothing is imported here, because `enqueue` works without asyncpg.
"""
