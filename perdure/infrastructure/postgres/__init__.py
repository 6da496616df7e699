"""`postgresql://`: any number of workers on any number of machines. It needs the `postgres` extra."""

from typing import TYPE_CHECKING

from perdure.infrastructure.extras import need

__all__ = ["PostgresBackend"]

if TYPE_CHECKING:
    from perdure.infrastructure.postgres.backend import PostgresBackend
else:

    def __getattr__(name: str) -> object:
        """Import the backend on first use, because `enqueue` is in this package and works without asyncpg."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        need("postgres", name)
        from perdure.infrastructure.postgres.backend import PostgresBackend

        return PostgresBackend
