"""`postgresql://`: any number of workers on any number of machines. It needs the `postgres` extra."""

from typing import TYPE_CHECKING

__all__ = ["PostgresBackend"]

if TYPE_CHECKING:
    from perdure.infrastructure.postgres.backend import PostgresBackend
else:

    def __getattr__(name: str) -> object:
        """Lazy, because `enqueue` works without asyncpg."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from perdure.infrastructure.postgres.backend import PostgresBackend

        return PostgresBackend
