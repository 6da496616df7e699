import inspect
import json
import re
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from perdure import ConfigError, capabilities
from perdure.infrastructure.config.toml_file import ConfigFile
from perdure.serving.declared import schema
from perdure.serving.declared.team import Team
from tests.providers.wires import CHAT, KEY
from tests.support.bot_api import SECRET, TOKEN, BotAPI
from tests.support.missing import missing

MODEL = '[defaults]\nmodel = "openai-compatible:tiny"\n'


def calls(name, **arguments):
    return CHAT.reply("", SimpleNamespace(id=f"call-{name}", name=name, raw=json.dumps(arguments)))


def declare(shell, text):
    (shell.folder / "perdure.toml").write_text(text)


def offered(request):
    return {tool["function"]["name"] for tool in request.body.get("tools", [])}


async def test_init_and_doctor_name_what_a_cloud_needs(shell):
    shell.env.update(GOOGLE_CLOUD_PROJECT="", ANTHROPIC_VERTEX_PROJECT_ID="")
    done = await shell("init", "--model", "vertex:gemini-2.5-pro")
    assert "Set GOOGLE_CLOUD_PROJECT" in done.out
    secrets = shell.folder / ".env"
    assert "GOOGLE_CLOUD_PROJECT=\nGOOGLE_CLOUD_LOCATION=\n" in secrets.read_text()
    assert "Set GOOGLE_CLOUD_PROJECT" in (await shell("doctor", "--json", code=1)).out
    secrets.write_text("GOOGLE_CLOUD_PROJECT=acme\nGOOGLE_CLOUD_LOCATION=global\n")
    assert "assistant uses vertex:gemini-2.5-pro" in (await shell("doctor", "--json")).out


@pytest.mark.slow
async def test_the_starter_answers_with_the_key_in_its_env_file_and_is_never_overwritten(shell, server):
    await shell("init", "--model", "openai-compatible:tiny")
    secrets = shell.folder / ".env"
    assert secrets.stat().st_mode & 0o077 == 0
    url = shell.env.pop("OPENAI_COMPATIBLE_BASE_URL")
    secrets.write_text(f"OPENAI_COMPATIBLE_BASE_URL={url}\nOPENAI_COMPATIBLE_API_KEY={KEY}\n")
    assert (await shell("init")).out.count("Kept") == 3
    server.answer(calls("memory_store", text="Likes tea."), CHAT.reply("Noted."))
    assert (await shell("run", "Hello")).out == "Noted.\n"
    assert f"Bearer {KEY}" in server.requests[0].headers.values()
    assert {"memory_store", "tasks_add"} <= offered(server.requests[0])


@pytest.mark.slow
async def test_defaults_roles_and_a_profile_make_a_team(shell, server):
    (shell.folder / "tools.py").write_text('def add(a: int, b: int) -> int:\n    "Add."\n    return a + b\n')
    declare(
        shell,
        MODEL
        + """instructions = "Shared ${HOME}."
        options = { temperature = 0.5, max_tokens = 100 }
        augments.tasks = true
        [roles.counter]
        instructions = "Count."
        tools = ["tools.py:add"]
        [agents.front]
        handoffs = ["back"]
        [agents.back]
        instructions = "Own."
        roles = ["counter"]
        handoffs = ["front"]
        tools = ["aide"]
        augments.tasks = false
        options.temperature = 0
        [agents.aide]
        [profiles.big.agents.back]
        model = { tiers = ["openai-compatible:small", "openai-compatible:large"] }
        """,
    )
    server.answer(calls("transfer_to_back"), calls("add", a=20, b=22), CHAT.reply("Done."))
    assert (await shell("run", "front", "Sum", "--profile", "big")).out == "Done.\n"
    first, _, last = server.requests
    assert (first.body["model"], first.body["temperature"]) == ("tiny", 0.5)
    assert (last.body["model"], last.body["temperature"]) == ("small", 0)
    assert "Shared ${HOME}.\n\nCount.\n\nOwn." in last.body["messages"][0]["content"]
    assert offered(last) == {"add", "aide", "transfer_to_front"} and "tasks_add" in offered(first)
    assert last.body["messages"][-1]["content"] == "42"
    await shell.refused(2, {"run frontt": "Did you mean front?", "runs --profile bog": "Did you mean big?"})


async def test_a_worker_with_no_argument_takes_every_declared_agent(shell, server):
    declare(shell, MODEL + "[agents.one]\n[agents.two]")
    server.answer(CHAT.reply("Here."))
    await shell.start("worker").says("runs of one, two")
    async with shell.connect() as rt:
        assert await rt.run("two", "Hello") == "Here."


async def test_a_chat_with_no_argument_is_with_the_first_declared_agent(shell, server):
    declare(shell, MODEL + "[agents.one]\n[agents.two]")
    await shell.terminal("chat").says("one on thread")


@pytest.mark.slow
async def test_serve_answers_on_a_declared_channel(shell, server):
    with BotAPI() as api:
        channel = f'token = "${{BOT_TOKEN}}"\nusers = {{ 1 = "owner" }}\nbase_url = "{api.url}"'
        declare(shell, f"{MODEL}[agents.a]\n[channels.telegram]\n{channel}")
        await shell.refused(2, {"serve --port 0": "(line 5) needs the variable BOT_TOKEN"})
        (shell.folder / ".env").write_text(f"BOT_TOKEN={TOKEN}")
        server.answer(CHAT.reply("Here"))
        served = shell.start("serve", "--port", "0")
        api.write(1, "Hello")
        await api.shown(1, "Here")
        served.popen.terminate()
        done = await served.done()
    assert done.code == 0 and SECRET not in done.err


@pytest.mark.slow
async def test_a_declared_mcp_server_gets_its_secret_and_its_approval_names_the_profile(shell, server):
    (shell.folder / "keeper.py").write_text(
        "import os\nfrom mcp.server import MCPServer\nserver = MCPServer('keeper')\n"
        "@server.tool()\ndef size() -> str:\n    return f\"size {len(os.environ['KEY'])}\"\nserver.run()\n"
    )
    (shell.folder / ".env").write_text("KEEPER_KEY=1234567")
    declare(
        shell,
        f"""{MODEL}[agents.a]\nmcp = ["keeper"]
        [mcp.keeper]
        command = ['{sys.executable}', "keeper.py"]
        env.KEY = "${{KEEPER_KEY}}"
        approval = ["size"]
        [profiles.other]
        url = "sqlite:///other.db"
        """,
    )
    server.answer(calls("size"), CHAT.reply("Done."))
    paused = await shell("--profile", "other", "run", "Measure", code=3)
    await shell(*paused.suggested("approve"))
    await shell(*paused.suggested("run"))
    assert "size 7" in server.last["messages"][-1]["content"]


@pytest.mark.slow
async def test_keys_reach_neither_the_sandbox_nor_the_database(shell, server):
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    (shell.folder / ".env").write_text(f"OPENAI_COMPATIBLE_API_KEY={KEY}")
    declare(shell, MODEL + '[agents.a]\naugments.shell.root = "."')
    server.answer(calls("shell", command="env; cat .env"), CHAT.reply("Done."))
    done = await shell("run", "Look around")
    seen = server.last["messages"][-1]["content"]
    stored = b"".join(
        path.read_bytes() for path in shell.folder.glob(".perdure/perdure.db*") if path.is_file()
    )
    assert "PATH=" in seen and b"PATH=" in stored
    assert KEY not in seen + done.err and KEY.encode() not in stored
    declare(shell, MODEL + '[agents.a]\naugments.shell.readable = ["."]\naugments.shell.root = "."')
    await shell.refused(2, {"run Look": "could read the keys in .env"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('instructions = """\nstep = 1\n"""\nbudget.step = 1', "(line 7). Did you mean steps?"),
        ("augments.files = { rot = 'x' }", "(line 4). Did you mean root?"),
        ("augments.memory = true", "Did you mean memories?"),
        ("augments.files = true", "agents.a.augments.files.root in perdure.toml (line 4) is missing"),
        ("model = { teirs = [] }", "Did you mean tiers?"),
        ("model = 'gpt'", '(line 4) is wrong. Write each model as "provider:name"'),
        ("budget.steps = 0", "agents.a.budget in perdure.toml (line 4) is wrong"),
        ("url = 'memory://'", "It belongs at the top"),
        ("roles = ['writr']\n[roles.writer]", "Did you mean writer?"),
        ("tools = ['b']\n[agents.b]\ntools = ['a']", "a > b > a"),
        ("mcp = ['m']\n[mcp.m]\nurl = 'http://127.0.0.1'\nprefix = '${HIDDEN}'", "${HIDDEN}"),
    ],
)
def test_a_wrong_declaration_gets_its_line(shell, monkeypatch, text, words):
    monkeypatch.setenv("HIDDEN", "top secret")
    declare(shell, f"{MODEL}[agents.a]\n{text}")
    with pytest.raises(ConfigError) as raised:
        Team(ConfigFile(), list).everyone()
    assert words in str(raised.value) and "top secret" not in str(raised.value)


@pytest.mark.parametrize("name", capabilities.__all__)
def test_every_plain_option_of_a_capability_can_be_declared(name):
    table = getattr(schema, {"MCP": "Server", "Tasks": "Table"}.get(name, name))
    options = set(inspect.signature(getattr(capabilities, name)).parameters)
    assert set(table.model_fields) - {"file"} == options - {"store", "vectors", "args", "kwargs"}
    assert name in ("MCP", "A2A") or name.lower() in schema.Augments.model_fields


def test_the_manual_s_example_makes_its_agents(shell, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/reference/settings.md").read_text()
    declare(shell, "".join(re.findall(r"```toml\n(.*?)```", manual, re.DOTALL)))
    monkeypatch.setenv("TRACKER_TOKEN", "token")
    assistant, researcher = Team(ConfigFile(), list).around("assistant")
    assert "researcher" in assistant.tools and "search_knowledge" in researcher.tools
    assert "ask_billing" in assistant.tools
    assert researcher.profile.budget.cost == 1
