"""The list of commands, and what surrounds each of them."""

import asyncio
import functools
import inspect
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any

import typer

from perdure.serving.cli import exits, terminal
from perdure.serving.cli.all_tenants import for_each_tenant
from perdure.serving.cli.commands import policies
from perdure.serving.cli.commands.chat import chat
from perdure.serving.cli.commands.check_replay import check_replay
from perdure.serving.cli.commands.control import cancel, resume, signal
from perdure.serving.cli.commands.copy import copy
from perdure.serving.cli.commands.demo import demo
from perdure.serving.cli.commands.doctor import doctor
from perdure.serving.cli.commands.evaluate import eval, record
from perdure.serving.cli.commands.init import init
from perdure.serving.cli.commands.listing import requests, runs
from perdure.serving.cli.commands.mcp import mcp
from perdure.serving.cli.commands.pause import pause, pauses, unpause
from perdure.serving.cli.commands.rekey import rekey
from perdure.serving.cli.commands.rewind import rewind
from perdure.serving.cli.commands.run import run
from perdure.serving.cli.commands.serve import serve
from perdure.serving.cli.commands.settle import answer, approve, deny, resolve
from perdure.serving.cli.commands.show import show
from perdure.serving.cli.commands.stats import stats
from perdure.serving.cli.commands.tenants import tenants
from perdure.serving.cli.commands.token import issue, listed, revoke
from perdure.serving.cli.commands.upkeep import forget, migrate, prune, restored
from perdure.serving.cli.commands.verify import verify
from perdure.serving.cli.commands.worker import worker
from perdure.serving.cli.option_groups import add_option
from perdure.serving.cli.options import Profile

COMMANDS: list[Callable[..., Any]] = [
    *(demo, run, chat, worker, serve, mcp),
    *(runs, show, requests, verify, stats, tenants),
    *(approve, deny, resolve, answer),
    *(signal, resume, rewind, cancel),
    *(pause, unpause, pauses),
    *(migrate, copy, restored, rekey, prune, forget, doctor, check_replay),
    *(record, eval),
    init,
]
"""The commands, in the order of the help. Each gives an `Exit`, or None for success, and may be async."""

FOR_EACH_TENANT: list[Callable[..., Any]] = [verify, stats, resume, cancel, prune]
"""These gain `--all-tenants`. `runs` and `requests` have it themselves, as they merge the tenants' lists."""

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        terminal.out.say(f"perdure {version('perdure')}")
        raise typer.Exit


@app.callback()
def _perdure(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
    profile: Profile = None,
) -> None:
    """Agents that survive crashes, deploys and week-long waits, and never repeat a side effect."""
    terminal.prepare()


def _with_exit_code(command: Callable[..., Any]) -> Callable[..., None]:
    """Wrap a command: run it if it is async, report its error, and add the option `--profile`."""

    @functools.wraps(command)
    def invoke(profile: str | None = None, **options: Any) -> None:
        try:
            code = command(**options)
            if inspect.iscoroutine(code):
                code = asyncio.run(code)
        except (Exception, KeyboardInterrupt) as error:
            code = exits.report(error)
        if code:  # a group's own function must return, or its subcommand would not run
            raise typer.Exit(int(code))

    add_option(invoke, "profile", Profile, None)
    return invoke


for _command in COMMANDS:
    app.command()(_with_exit_code(for_each_tenant(_command) if _command in FOR_EACH_TENANT else _command))

_token = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
_TOKEN: dict[str, Callable[..., Any]] = {"issue": issue, "list": listed, "revoke": revoke}
for _name, _command in _TOKEN.items():
    _token.command(_name)(_with_exit_code(_command))
app.add_typer(_token, name="token", help="Issue, list and revoke the tokens that `perdure serve` accepts.")

_policies = typer.Typer(rich_markup_mode=None)
_policies.callback(invoke_without_command=True)(_with_exit_code(policies.listed))
_policies.command("retire")(_with_exit_code(policies.retire))
app.add_typer(_policies, name="policies")
