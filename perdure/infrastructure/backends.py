"""From a URL to an open backend. Each backend is imported only when a URL names it."""

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple, cast

from perdure.infrastructure.config import env_file, project
from perdure.infrastructure.config.settings import DEFAULT_URL, Settings
from perdure.infrastructure.extras import need, warn_once
from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.runtime.backend import Backend

_URLS = (
    "memory://, sqlite:///relative/path.db, sqlite:////absolute/path.db or postgresql://user@host/database"
)


class Address(NamedTuple):
    kind: str
    """`memory`, `sqlite` or `postgres`."""
    path: str = ""


def given(url: object) -> Backend | None:
    """The backend, if `connect` was given one in place of a URL."""
    # Not isinstance: from Python 3.12 on, that misses a backend which delegates through __getattr__.
    if not hasattr(url, "commit"):
        return None
    if isinstance(url, type):
        raise ConfigError(f"connect() was given the class {url.__name__}. Give an instance of it, or a URL.")
    if lacks := [name for name in vars(Backend) if not name.startswith("_") and not hasattr(url, name)]:
        raise ConfigError(
            f"connect() was given a {type(url).__name__}, which is no Backend: it lacks {', '.join(lacks)}. "
            f"Give a Backend, or one of {_URLS}."
        )
    return cast(Backend, url)


def address(url: str) -> Address:
    """The kind of backend that a URL names, and the absolute path if that is SQLite. Raises `ConfigError`."""
    scheme, separator, rest = url.strip().partition("://")
    kind = scheme.lower().partition("+")[0] if separator else ""  # SQLAlchemy names its driver after a plus
    if kind == "memory" and not rest:
        return Address("memory")
    if kind in ("postgres", "postgresql"):
        return Address("postgres")
    if kind == "sqlite":
        if not rest.startswith("/") or rest[1:] in ("", ":memory:") or "?" in rest or "\0" in rest:
            raise ConfigError(
                f"A SQLite URL names a file after three slashes, and has no options. Use {_URLS}."
            )
        return Address("sqlite", os.path.abspath(os.path.expanduser(rest[1:])))
    # The rest of the URL may hold a password.
    problem = f"The URL's scheme {kind[:20]!r} is not known" if kind.isalnum() else "The URL has no scheme"
    if kind in ("http", "https"):
        problem += ". Give the database's URL, and not that of a server"
    raise ConfigError(f"{problem}. Use {_URLS}.")


def _unopened(settings: Settings) -> Any:
    """The SQLite or PostgreSQL backend that the settings name, not yet opened. None for `memory://`."""
    kind, path = address(settings.url)
    if kind == "sqlite":
        from perdure.infrastructure.sqlite import SqliteBackend

        return SqliteBackend(path, migrate=settings.migrate)
    if kind == "postgres":
        need("postgres", "The PostgreSQL URL")
        from perdure.infrastructure.postgres import PostgresBackend

        return PostgresBackend(
            settings.url, pool_size=settings.pool_size, migrate=settings.migrate, notify=not settings.redis
        )
    return None


@asynccontextmanager
async def opened(settings: Settings) -> AsyncIterator[Backend]:
    """Open the backend that the settings name, behind Redis if they name that too."""
    backend = _unopened(settings)
    if backend is None:  # no other process can share it, so Redis has nothing to add
        from perdure.infrastructure.in_memory import InMemoryBackend

        yield InMemoryBackend()
        return
    if note := second_database_note(settings):
        warn_once(note)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(backend)
        if address(settings.url).kind == "postgres":
            _warn_of_runs_left_behind()
        if settings.redis:
            backend = await stack.enter_async_context(behind_redis(backend, settings.redis))
        yield backend


def _default_database(folder: Path) -> Path:
    return Path(os.path.abspath(folder / DEFAULT_URL.removeprefix("sqlite:///")))


def second_database_note(settings: Settings) -> str:
    """The warning for a default database that is about to be made in a project inside another, or ""."""
    path = address(settings.url).path
    if not path or os.path.exists(path):
        return ""
    folders = env_file.project_folders()
    if Path(path) != _default_database(folders[-1]):
        return ""
    for outer in project.folders_upwards()[len(folders) :]:
        if os.path.exists(_default_database(outer)) or os.path.exists(outer / project.CONFIG_FILE):
            return (
                f"{path} is a new database, apart from that of {outer.resolve()}, because "
                f"{folders[-1].resolve()} has its own .perdure, perdure.toml or pyproject.toml. "
                "To share one, give its URL."
            )
    return ""


def _warn_of_runs_left_behind() -> None:
    """Warn if the project has moved to PostgreSQL without copying the runs in its default SQLite file."""
    folder = env_file.project_folders()[-1]
    if (path := _default_database(folder)).is_file():
        from perdure.infrastructure.sqlite.copied_marker import holds_uncopied_runs

        if holds_uncopied_runs(path):
            copy = command("copy", f"sqlite:///{os.path.relpath(path)}", tenant=None)
            warn_once(
                f"{path} holds runs that PostgreSQL does not know of, so their ids would run again. "
                f"Before any run starts there, run `{copy}`. Or delete the file."
            )


def behind_redis(backend: Any, url: str) -> Any:
    need("redis", "The Redis URL")
    from perdure.infrastructure.redis import RedisBackend

    return RedisBackend(backend, url, backend.identity)


async def copy_database(source: str, settings: Settings) -> dict[str, int]:
    """Copy a SQLite file into the settings' database. Returns the number of rows of each table."""
    kind, path = address(source)
    if kind != "sqlite":
        raise ConfigError("Only SQLite can be copied. Give a source such as sqlite:///.perdure/perdure.db.")
    if address(settings.url).kind != "postgres":
        raise ConfigError("The target must be PostgreSQL. Give --url postgresql://user@host/database.")
    need("postgres", "The PostgreSQL URL")
    from perdure.infrastructure.postgres import sqlite_import

    return await sqlite_import.copy(Path(path), settings.url, migrate=settings.migrate)


async def pending_sql(settings: Settings, *, check_role: bool = False) -> list[str]:
    """The migrations that the database lacks. This changes nothing.

    With `check_role`, a PostgreSQL role that could not work under these settings is a `ConfigError`.
    """
    backend = _unopened(settings)
    if check_role and address(settings.url).kind == "postgres":
        from perdure.infrastructure.postgres import schema

        await schema.check_role(settings.url, migrates=settings.migrate)
    return await backend.pending_sql() if backend else []
