"""`perdure record` and `perdure eval`."""

import asyncio
import re
import sys
from collections.abc import Coroutine
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from perdure.fabric.internals import Check, Difference, record_run
from perdure.infrastructure import serving_factory
from perdure.infrastructure.serving_factory import App, load
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT
from perdure.serving.cli.database import Database
from perdure.serving.cli.exits import Exit
from perdure.serving.cli.importing import FORMS
from perdure.serving.cli.loading import load_agents, load_app, load_function, load_neighbours
from perdure.serving.cli.options import Json, Tenant, Url
from perdure.serving.cli.terminal import err, out


def record(
    run_ids: Annotated[list[str], typer.Argument(metavar="RUN", help="Ids from `perdure runs`.")],
    to: Annotated[
        Path | None,
        typer.Option("--out", metavar="PATH", help="A .json file, or a folder. By default stdout."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--app", metavar="FILE", help="The file whose App has your `redact`.")
    ] = None,
    url: Url = None,
    tenant: Tenant = DEFAULT_TENANT,
) -> Coroutine[Any, Any, None]:
    """Save ended runs as test cases for `perdure eval`."""
    run_ids = list(dict.fromkeys(run_ids))
    paths = _paths(run_ids, to)
    database = Database(url, tenant)
    database.check_exists()
    with redirect_stdout(sys.stderr):
        app = App() if name is None else load_app(name)
    if app is None:
        raise ConfigError(f"{name} has no App, so it has no `redact`. Define one, or leave --app out.")
    return _record(database, App(redact=app.redact), name, dict(zip(run_ids, paths, strict=True)))


def _paths(run_ids: list[str], to: Path | None) -> list[Path | None]:
    if to is None or (to.suffix.lower() == ".json" and not to.is_dir()):
        if len(run_ids) > 1:
            raise InvalidInput("Each run needs a file of its own. Give a folder, as in --out cases.")
        return [to]
    # An id may hold anything, such as a slash.
    stems = [re.sub(r"[^A-Za-z0-9_-]", "_", id)[:200] for id in run_ids]
    if len({stem.lower() for stem in stems}) < len(stems):
        raise InvalidInput("Two of these ids would give one file name. Record each with --out FILE.json.")
    return [to / f"{stem}.json" for stem in stems]


async def _record(database: Database, app: App, app_name: str | None, paths: dict[str, Path | None]) -> None:
    async with app.connect(database.url, worker=False) as rt:
        for id, path in paths.items():
            recording = await record_run(await rt.tenant(database.tenant).get(id))
            if path is None:
                out.json(recording.document())
            else:
                recording.save(path)
                out.say(f"Saved {path}")
    if app.redact is None:
        advice = "To apply your App's `redact` too, add --app FILE."
        if app_name is not None:
            advice = f"The App of {app_name} has no `redact`."
        err.say(f"Only known secrets were removed. {advice}")


def eval(
    name: Annotated[str, typer.Argument(metavar="AGENT", help=f"{FORMS}.")],
    cases: Annotated[
        list[Path], typer.Argument(metavar="CASE", help="Files from `perdure record`, or folders of them.")
    ],
    model: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="In place of every agent's own model.")
    ] = None,
    check: Annotated[
        str | None,
        typer.Option(
            "--check", metavar="FILE:FUNCTION", help="Judges each case. By default none may differ."
        ),
    ] = None,
    ignore: Annotated[
        list[Difference] | None,
        typer.Option("--ignore", help="A difference that does not fail a case. May be repeated."),
    ] = None,
    timeout: Annotated[float, typer.Option("--timeout", metavar="SECONDS", help="For each case.")] = 300,
    concurrency: Annotated[int, typer.Option("--concurrency", metavar="N", help="Cases at once.")] = 4,
    as_json: Json = False,
) -> Exit:
    """Run this code on recorded cases, with tools answered from the recordings.

    No tool is called, and no database is opened. Exits with 1 if a case fails.
    """
    if check and ignore:
        raise InvalidInput("--check alone decides. Leave --ignore out, and read case.differences there.")
    load()  # exports .env, which may have the models' keys
    with redirect_stdout(sys.stderr):  # what the user's code prints is no part of the report
        named = load_agents(name)
        app = replace(load_app(name) or App(), agents=load_neighbours(name))
        judge = load_function(check) if check else _ignoring(ignore) if ignore else None
        # With one agent named, it takes every case, also if it has been renamed since.
        agent = named[0] if len(named) == 1 and ":" in name else None
        evaluation = serving_factory.evaluate(
            agent or app, cases, judge, app=app, model=model, timeout=timeout, concurrency=concurrency
        )
        report = asyncio.run(evaluation)
    if as_json:
        out.json(report.document())
    else:
        out.write(f"{report}\n")
    return Exit.OK if report.ok else Exit.FAILED


def _ignoring(ignored: list[Difference]) -> Check:
    def check(case: Any) -> None:
        if others := [each for each in case.differences if each not in ignored]:
            raise AssertionError(f"It has other {', '.join(others)}.")

    return check
