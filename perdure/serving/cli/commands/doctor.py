"""`perdure doctor`. It changes nothing."""

import asyncio
import os
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import typer

from perdure.fabric.fleet import STRANDED, Fleet, survey
from perdure.infrastructure import serving_factory as factory
from perdure.kernel.core.errors import PerdureError
from perdure.kernel.runtime.records import FORMAT
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.loading import FORMS, load_agents
from perdure.serving.cli.options import Json, Url
from perdure.serving.cli.terminal import out, styled

_KEYS = ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_API_KEY", "OPENAI_COMPATIBLE_API_KEY"]
_STYLES = {"ok": "green", "note": "dim", "problem": "bold red"}


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "problem"]
    check: str
    detail: str


def doctor(
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[AGENT]...", help=f"Also check these agents' models: {FORMS}."),
    ] = None,
    url: Url = None,
    as_json: Json = False,
) -> Exit:
    """Check settings, connections, the schema, extras and keys, and name runs that no worker can take."""

    async def examine() -> list[Finding]:
        return [each async for each in _database(url)]

    with redirect_stdout(sys.stderr):
        findings = [*asyncio.run(examine()), *_installation(), *_agents(names or [])]
    if as_json:
        out.json(findings)
    else:
        out.columns([(styled(each.level, _STYLES[each.level]), each.check, each.detail) for each in findings])
    return Exit.FAILED if any(each.level == "problem" for each in findings) else Exit.OK


async def _database(url: str | None) -> AsyncIterator[Finding]:
    check = "settings"
    try:
        settings = factory.load(url=url)
        kind, path = factory.address(settings.url)
        yield Finding("ok", check, f"concurrency {settings.concurrency}, lease {settings.lease:g} s")
        check = "database"
        if not Database(url).durable or (path and not os.path.exists(path)):
            yield Finding(
                "note", check, f"{path} is made on first use" if path else "memory:// keeps nothing"
            )
            return
        pending = await factory.pending_sql(settings)
        yield Finding("ok", check, f"{path or kind} answers")
        if pending:
            advice = "connecting applies it, and so does" if settings.migrate else "run"
            yield Finding(
                "note" if settings.migrate else "problem",
                "schema",
                f"needs a migration; {advice}: perdure migrate",
            )
            return
        yield Finding("ok", "schema", "up to date")
        async with factory.open_backend(url) as backend:
            for finding in _fleet(await survey(backend)):
                yield finding
            check = "redis"
            if ping := getattr(backend, "ping", None):
                yield Finding("ok", check, f"{await ping()} answers")
    except PerdureError as error:
        yield Finding("problem", check, str(error))


def _fleet(fleet: Fleet) -> Iterator[Finding]:
    for worker in fleet.workers:
        yield Finding("ok", "worker", f"{worker.id} has {', '.join(worker.agents) or 'no agent'}")
    if not fleet.workers:
        yield Finding("note", "worker", "none is live")
    groups: dict[tuple[str, bool], list[str]] = defaultdict(list)
    for run in fleet.stranded:
        groups[run.agent, run.format > FORMAT].append(
            run.id + ("" if run.tenant == "default" else f" (tenant {run.tenant})")
        )
    for (agent, newer), ids in groups.items():
        more = (
            ""
            if len(ids) <= 10
            else f" and {len(ids) - 10}{' or more' * (len(fleet.stranded) == STRANDED)} others"
        )
        advice = "Upgrade the workers" if newer else f"Start a worker that has the agent {agent}"
        yield Finding("problem", "runs", f"No live worker can take {', '.join(ids[:10])}{more}. {advice}.")


def _installation() -> Iterator[Finding]:
    for check, present in [
        ("extras", {extra: factory.installed(extra) for extra in factory.EXTRAS}),
        ("keys", {key: bool(os.environ.get(key, "").strip()) for key in _KEYS}),
    ]:
        have, lack = (
            [name for name, found in present.items() if found is wanted] for wanted in (True, False)
        )
        yield Finding(
            "note", check, f"present: {', '.join(have) or 'none'}; absent: {', '.join(lack) or 'none'}"
        )


def _agents(names: Sequence[str]) -> Iterator[Finding]:
    for name in names:
        agents: list[Any] = []
        try:
            agents = load_agents(name)
        except PerdureError as error:
            yield Finding("problem", "agent", str(error))
        for agent in agents:
            try:
                for model in agent.profile.models:
                    factory.resolve(model)
                yield Finding("ok", "agent", " uses ".join([agent.name, *agent.profile.models]))
            except PerdureError as error:
                yield Finding("problem", "agent", f"{agent.name}: {error}")
