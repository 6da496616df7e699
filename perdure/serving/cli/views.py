"""How runs and requests are shown, by whichever command."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.text import Text

from perdure.fabric.internals import Request, settling_commands
from perdure.fabric.run import RunState
from perdure.kernel.runtime.records import RequestKind, Status
from perdure.serving.cli import answers, diffs, wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.terminal import Output, Part, styled

MAX_ARGUMENT_BESIDE_DIFF = 60
"""Beside a diff, a longer argument is left out: it is the content that the diff shows. Paths are shorter."""

_COLOURS = {
    Status.RUNNING: "cyan",
    Status.WAITING: "yellow",
    Status.BLOCKED: "bold red",
    Status.COMPLETED: "green",
    Status.FAILED: "red",
}


def status(state: RunState) -> Text:
    return styled(state.status, _COLOURS.get(state.status, ""))


def describe_request(output: Output, request: Request, commands: Sequence[str] = ()) -> None:
    """Print a request, and the commands that settle it.

    A person decides on what is shown here, so no argument is shortened unless a diff stands in for it.
    """
    is_diff = request.kind is RequestKind.APPROVAL and diffs.contains_diff(request.prompt)
    output.say(
        styled(f"{request.kind.capitalize()} {request.id}", "bold yellow"), f" of run {request.run_id}"
    )
    fields: dict[str, Part | None] = {
        "call": request.tool and styled(_call(request.tool, request.arguments, is_diff), "bold"),
        "note" if request.tool else "asks": None if is_diff else request.prompt,
        "expects": None if request.schema is None else answers.expected(request.schema),
        "for": request.to,
        "root": None if request.root == request.run_id else request.root,
        "about": wording.brief(wording.pairs(request.metadata), wording.EXPLAINED),
        "expires": wording.moment(request.expires_at) if request.expires_at else None,
    }
    output.columns([(styled(f"{name:7}", "dim"), value) for name, value in fields.items() if value], indent=2)
    for line in diffs.coloured(request.prompt) if is_diff else ():
        output.say("  ", line)
    for command in commands:
        output.say("  ", styled(command, "cyan"))  # on one line however long, to be pasted


def _call(tool: str, arguments: Mapping[str, Any], beside_diff: bool) -> str:
    def shown(name: str, value: Any) -> str:
        pair = wording.pairs({name: value})
        literal = wording.literal(value)
        if beside_diff and len(literal) > MAX_ARGUMENT_BESIDE_DIFF:
            return f"{pair.removesuffix(literal)}<{wording.count(len(literal), 'character')}>"
        return pair

    return f"{tool}({', '.join(shown(name, value) for name, value in arguments.items())})"


def list_requests(output: Output, requests: Sequence[Request], database: Database) -> None:
    """Print each request with the commands that settle it."""
    for request in requests:
        describe_request(output, request, settling_commands(request.kind, request.id, database.command))
        output.say()
