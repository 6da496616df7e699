"""The commands that messages suggest can be pasted into a shell."""

import ast
import re
import subprocess
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

import perdure
from perdure import Context, tool, workflow
from perdure.kernel.core.commands import command
from perdure.serving.cli.app import app
from perdure.testing import settle

SOURCE = Path(perdure.__file__).parent
COMMANDS = typer.main.get_command(app).commands
AWKWARD = ["x; echo hi #", "--force", "-", "$(echo hi)", "it's  \\", "a\nb\x1b[2J'\\1", "a\u202eb", "~", "*"]


def pasted(line):
    """The subcommand and its parameters, as bash and then our parser read them."""
    script = f"perdure() {{ printf '%s\\0' \"$@\"; }}; {line}"
    printed = subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout
    name, *words = printed.decode().split("\0")[:-1]
    return name, COMMANDS[name].make_context(name, words).params


@pytest.mark.parametrize("word", AWKWARD)
def test_any_id_and_tenant_reach_the_command_as_they_are(word):
    line = command("cancel", word, reason=word, tenant=word)
    _, given = pasted(line)
    assert (given["run_id"], given["reason"], given["tenant"], given["force"]) == (word, word, word, False)
    assert line.isprintable()


@pytest.mark.parametrize("id", ["x; echo hi #", "--force"])
async def test_the_advice_about_a_blocked_run_leads_to_that_run(tmp_path, caplog, id):
    @tool(effect="read")
    async def look(text: str) -> None: ...

    def version(text):
        @workflow(name="claim")
        async def claim(ctx: Context) -> None:
            await ctx.call(look, text)
            await ctx.receive("go")

        return claim

    url = f"sqlite:///{tmp_path}/runs.db"
    async with perdure.connect(url, agents=[version("old")]) as rt:
        await rt.tenant("acme inc").start("claim", id=id)
        await settle(rt)
    async with perdure.connect(url, agents=[version("new")]) as rt:
        run = await rt.tenant("acme inc").get(id)
        await run.signal("go")
        advice = [(await run.wait()).reason, *caplog.messages]
    found = [pasted(each[each.index("perdure ") :]) for each in advice if "perdure " in each]
    assert [(name, given["run_id"], given["tenant"]) for name, given in found] == [
        ("cancel", id, "acme inc"),
        ("show", id, "acme inc"),
    ]


# A subcommand and plain words, and then a place for a value: {}, %s, or the end of a piece of text.
HAND_BUILT = re.compile(rf"\bperdure ({'|'.join(COMMANDS)})( [\w|-]+)*[ =]['\"]?(\{{|%|$)")


def hand_built(source):
    """The lines on which a value is put into a command."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Constant(str(text)) if HAND_BUILT.search(text):
                yield node.lineno
            case ast.List([ast.Constant("perdure"), *_]):
                yield node.lineno


@pytest.mark.parametrize(
    "source",
    [
        'f"See: perdure show {id}"',
        "f\"See: perdure show '{id}'\"",
        '"perdure cancel --force " + id',
        'log("perdure token revoke %s", id)',
        '"perdure approve {id}".format(id=id)',
        'shlex.join(["perdure", "show", id])',
    ],
)
def test_the_search_for_hand_built_commands_finds_each_way_to_build_one(source):
    assert list(hand_built(source)) == [1]


@pytest.mark.slow
def test_no_source_puts_a_value_into_a_command_by_itself():
    python = [path for path in SOURCE.rglob("*.py") if path != SOURCE / "kernel/core/commands.py"]
    found = [f"{path}:{line}" for path in python for line in hand_built(path.read_text())]
    in_script = re.compile(r"""\bperdure( [\w-]+)*( \$\{| ?["'`] *\+)""")
    found += [str(path) for path in SOURCE.rglob("*.js") if in_script.search(path.read_text())]
    assert found == [], "Build it with perdure.kernel.core.commands.command."


def test_the_help_explains_arguments():
    assert "An id from `perdure runs`." in CliRunner().invoke(app, ["show", "--help"]).output
