"""The database and tenant that a command works on."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from perdure.fabric.runtime import Runtime
from perdure.infrastructure.serving_factory import PROFILE, App, address, connect, load
from perdure.kernel.core.commands import command
from perdure.kernel.core.errors import ConfigError, RunNotFound
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.serving.cli.terminal import err

_TENANTS_NAMED = 5


@dataclass(frozen=True)
class Database:
    """What `--url` and `--tenant` name. With `url` None, the settings choose the database."""

    url: str | None
    tenant: str = DEFAULT_TENANT

    @asynccontextmanager
    async def client(self, *, expects_runs: bool = False) -> AsyncIterator[Runtime]:
        """The tenant's runtime, which executes nothing, on a database that is already there.

        A command that `expects_runs` would succeed in the wrong tenant too, so its user is warned.
        """
        async with self.client_of_all_tenants() as rt:
            try:
                yield rt.tenant(self.tenant)
            except RunNotFound as error:
                if hint := await self._where_runs_are(rt):
                    raise RunNotFound(f"{error} {hint}") from None
                raise
            if expects_runs and (hint := await self._where_runs_are(rt)):
                err.say(hint)

    async def _where_runs_are(self, rt: Runtime) -> str | None:
        """What to tell somebody who may have forgotten or mistyped `--tenant`."""
        if await rt.tenant(self.tenant).runs(limit=1) or not (others := await rt.tenants()):
            return None
        names = ", ".join(others[:_TENANTS_NAMED]) + (" and more" if len(others) > _TENANTS_NAMED else "")
        return f"The tenant {self.tenant} has no runs at all. These have: {names}. Choose with --tenant NAME."

    @asynccontextmanager
    async def client_of_all_tenants(self) -> AsyncIterator[Runtime]:
        """As `client`, but `tenants()` lists the tenants, and `tenant(name)` gives each one's runtime."""
        self.check_exists()
        async with connect(self.url, worker=False) as rt:
            yield rt

    @asynccontextmanager
    async def worker(self, app: App, **options: Any) -> AsyncIterator[Runtime]:
        async with app.connect(self.url, **options) as rt:
            yield rt.tenant(self.tenant)

    @property
    def name(self) -> str:
        """The file or server of a durable database, fit to print.

        Where part of a password could be mistaken for the host, the host is left out.
        """
        url = load(url=self.url).url.strip()
        if path := address(url).path:
            return path
        place = re.fullmatch(r"[^/]*//(?:[^/?@]*@)?([^?@]+)(?:\?[^@]*)?", url)
        return f"PostgreSQL at {place[1]}" if place else "PostgreSQL"

    @property
    def durable(self) -> bool:
        """Whether runs outlive this process."""
        return address(load(url=self.url).url).kind != "memory"

    def check_durable(self) -> None:
        if not self.durable:
            raise ConfigError(
                "A memory:// database lives in one process, and this command needs one that is shared. "
                "Give a URL such as sqlite:///agents.db."
            )

    def check_exists(self) -> None:
        """Refuse a SQLite file that is not there.

        Connecting would create it, which turns a mistyped path into an empty listing.
        """
        self.check_durable()
        if (path := address(load(url=self.url).url).path) and not os.path.exists(path):
            raise ConfigError(
                f"There is no database at {path}. Name yours with --url or PERDURE_URL, "
                "or make one with `perdure run` or `perdure worker`."
            )

    def command(self, name: str, /, *arguments: str | None, **options: Any) -> str:
        """A command to suggest, with the options that lead it to the same runs."""
        options["profile"] = os.environ.get(PROFILE) or None
        if self.url is not None and self.durable:
            # The URL of a server may hold a password.
            options["url"] = self.url if self.url.startswith("sqlite") else "URL"
        return command(name, *arguments, tenant=self.tenant, **options)
