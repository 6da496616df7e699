"""How runs and requests are shown, by whichever command."""

from collections.abc import Sequence

from rich.text import Text

from perdure.fabric.requests import COMMANDS, Request
from perdure.fabric.run import RunState
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import answers, wording
from perdure.serving.cli.database import Database
from perdure.serving.cli.terminal import Output, Part, styled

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
    """The arguments are never shortened: a person decides on what is shown here."""
    output.say(
        styled(f"{request.kind.capitalize()} {request.id}", "bold yellow"), f" of run {request.run_id}"
    )
    fields: dict[str, Part | None] = {
        "call": request.tool and styled(wording.call(request.tool, request.arguments), "bold"),
        "note" if request.tool else "asks": request.prompt,
        "expects": None if request.schema is None else answers.expected(request.schema),
        "for": request.to,
        "expires": wording.moment(request.expires_at) if request.expires_at else None,
    }
    output.columns([(styled(f"{name:7}", "dim"), value) for name, value in fields.items() if value], indent=2)
    for command in commands:
        output.say("  ", styled(command, "cyan"))  # on one line however long, to be pasted


def list_requests(output: Output, requests: Sequence[Request], database: Database) -> None:
    """Each with the commands that settle it."""
    for request in requests:
        commands = COMMANDS[request.kind].split(", or ")
        describe_request(output, request, [each.format(id=database.words(request.id)) for each in commands])
        output.say()
