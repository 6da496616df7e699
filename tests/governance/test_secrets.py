"""With default settings, the secrets in an error reach no database, log, model or caller."""

import json
import logging
import random
import re
from pathlib import Path
from urllib.parse import quote, quote_plus

import pydantic
import pytest

import perdure
from perdure import Agent, Augment, Caller, Context, Health, InvalidInput, Middleware, Retry, tool, workflow
from perdure.agents.redaction import OWN_LOGGERS, Redactor
from perdure.capabilities import MCP
from perdure.serving.gateway.errors import described
from perdure.testing import FunctionModel, call

IN_ENVIRONMENT, IN_FILE, IN_SETTINGS = "zq1/env+key=", "zq2 from the file", "zq3" + "audit" * 8
LEAK = (
    f"Refused {IN_ENVIRONMENT}, {quote_plus(IN_FILE)} and {IN_SETTINGS} at "
    "https://app:zq4@bank.example/pay?sig=zq5 for card zq6"
)
CLEAN = "Refused ***, *** and *** at https://app:***@bank.example/pay?*** for card (card)"


@pytest.fixture
def connect(tmp_path, monkeypatch, no_ambient_settings):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BANK_API_KEY", IN_ENVIRONMENT)
    Path(".env").write_text(f"MAIL_PASSWORD='{IN_FILE}'\n")
    return lambda *agents, **options: perdure.connect(
        "sqlite:///runs.db",
        agents=agents,
        settings={"audit_key": IN_SETTINGS},
        redact=lambda text: text.replace("zq6", "(card)"),
        **options,
    )


def fail(*args, **kwargs):
    raise RuntimeError(LEAK)


async def fail_later(*args, **kwargs):
    fail()


def lose_reply() -> None:
    raise TimeoutError(LEAK)


def act() -> None: ...


def failing_act() -> None:
    fail()


def layer(member):
    return [type("Layer", (Middleware,), {member: fail_later})()]


def augment(member):
    return [type("Part", (Augment,), {member: fail_later})()]


class Checked(pydantic.BaseModel):
    value: int = 0

    @pydantic.model_validator(mode="after")
    def check(self):
        raise ValueError(LEAK)


def checked_act(value: Checked) -> None: ...


@workflow(name="act")
async def failing_child(ctx: Context) -> None:
    fail()


PATHS = {
    "tool": {"tools": [tool(failing_act, name="act")]},
    "doubt": {"tools": [tool(lose_reply, name="act")]},
    "reconcile": {"tools": [tool(lose_reply, name="act", reconcile=fail)]},
    "validator": {"tools": [tool(checked_act, name="act")], "arguments": {"value": {}}},
    "approval rule": {"tools": [tool(act, approval=fail)]},
    "workflow": {"tools": [failing_child]},
    "model": {"model": FunctionModel(fail)},
    "policy": {"policy": fail},
    **{f"{each} middleware": {"middleware": layer(each)} for each in ("model", "tool", "on_start", "on_end")},
    **{f"augment's {each}": {"augments": augment(each)} for each in ("context", "guidance", "stop")},
    "on_request": {"tools": [tool(act, approval=True)], "on_request": fail},
}


@pytest.mark.parametrize("path", PATHS)
async def test_an_error_loses_its_secrets_on_every_path(connect, caplog, path):
    options, shown = dict(PATHS[path]), []
    arguments, on_request = options.pop("arguments", {}), options.pop("on_request", None)

    def reply(messages):
        shown.append(repr(messages))
        return "Sorry." if messages[-1].role == "tool" else call("act", **arguments)

    defaults = {"model": FunctionModel(reply), "tools": [act], "retries": Retry(attempts=1)}
    agent = Agent("a", **defaults | options)
    async with connect(agent, on_request=on_request) as rt:
        state = await (await rt.start(agent, "Go")).wait()
    stored = b"".join(each.read_bytes() for each in Path().glob("runs.db*") if each.is_file())
    everything = " ".join([*shown, repr(state), caplog.text, stored.decode("latin-1")])
    assert CLEAN in everything
    assert re.findall(r"zq\d", everything) == []


async def test_health_the_gateway_and_any_line_of_the_log_lose_them_too(connect, caplog):
    class Unwell(Augment):
        async def health(self):
            return Health(False, LEAK)

    async with connect(augments=[Unwell(), *augment("health")]) as rt:
        assert [each.detail for each in (await rt.health()).values()] == [CLEAN, f"RuntimeError: {CLEAN}"]
        assert described(InvalidInput(LEAK))[1]["message"] == CLEAN
        for name in OWN_LOGGERS:
            try:
                fail()
            except RuntimeError as error:
                logging.getLogger(name).exception("With %s: %s", IN_FILE, error)
    assert caplog.messages == [f"With ***: {CLEAN}"] * len(OWN_LOGGERS)
    assert "Traceback" in caplog.text and re.findall(r"zq\d", caplog.text) == []


async def test_a_users_invalid_answer_is_refused_without_the_validators_secrets(connect):
    @workflow
    async def asking(ctx: Context) -> None:
        await ctx.ask("Which?", Checked)

    async with connect(asking) as rt:
        run = await rt.start(asking, caller=Caller("alice"))
        await rt.answer((await run.wait()).requests[0].id, {"value": 1})
        assert CLEAN in (await run.wait()).requests[0].prompt


async def test_an_augment_that_fails_to_start_leaves_no_secret_in_the_traceback(connect):
    with pytest.raises(perdure.ConfigError) as caught:
        async with connect(augments=augment("start")):
            pass
    assert CLEAN in str(caught.value)
    assert caught.value.__cause__ is None and caught.value.__suppress_context__


def test_every_logger_of_ours_is_filtered():
    source = "".join(path.read_text() for path in Path(perdure.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'getLogger\((?:"(perdure[^"]*)"|__name__)', source)) == set(OWN_LOGGERS)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("401 for url 'http://h:80/a?key=S&b=1'.", "401 for url 'http://h:80/a?***'."),
        ("Max retries with url: /v1/a?key=S (Caused by)", "Max retries with url: /v1/a?*** (Caused by)"),
        ("Bad URL '/a?q=New York&key=S'", "Bad URL '/a?*** York&***'"),
        ("https://h/a?S and https://h/#access_token=S", "https://h/a?*** and https://h/#***"),
        ("redis://:S@h postgres://me@corp:S@/#?S@h/db", "redis://:***@h postgres://me@corp:***@h/db"),
        ('["http://h:80","amqp://u:S@h"]', '["http://h:80","amqp://u:***@h"]'),
        (f"https://{'S' * 30}@github.com/a", "https://***@github.com/a"),
        ("to https%3A%2F%2Fu%3AS%40h%2Fa%3Fkey%3DS", "to https%3A%2F%2Fu%3A***%40h%2Fa%3F***"),
        ("host=h password='S S' Pwd=S;Uid=u", "host=h password=*** Pwd=***;Uid=u"),
        ("{'Authorization': 'Bearer S0123456789abcdefg'}", "{'Authorization': 'Bearer ***'}"),
    ],
)
def test_urls_lose_their_queries_and_passwords(text, expected):
    assert Redactor().redact(text) == expected == Redactor().redact(expected)


@pytest.mark.parametrize(
    ("name", "value", "quoted"),
    [
        ("PGPASSWORD", "4711", "4711"),
        ("stripeApiKey", "abc123", "abc123"),
        ("DATABASE_URL", "postgres://app:p%40ss99@db/app", "p@ss99"),
        ("ODBC", "Server=db;Password=letmein;", "letmein"),
        ("API_KEYS", "0123456789ab,ba9876543210", "ba9876543210"),
        ("SLACK_WEBHOOK_URL", "https://hooks.example/T1/0123456789abcdef", "0123456789abcdef"),
        ("PRIVATE_KEY", "BEGIN\n" + "\n".join(f"{n:064}" for n in range(50)), f"{7:064}"),
        ("LLM_TOKEN", "sk-" + "0123456789" * 6, "sk-012345678901234567890...8901234567890123456789"),
    ],
)
def test_a_secret_is_found_in_any_kind_of_variable(name, value, quoted):
    assert Redactor([(name, value)]).redact(f"Bad '{quoted}'.") == "Bad '***'."


def test_a_secret_is_found_however_it_was_encoded():
    rng = random.Random(1)
    encodings = [
        *(str, quote, quote_plus, lambda text: quote(quote(text, "")), lambda text: quote(text, "@:$&")),
        lambda text: re.sub("%..", lambda found: found[0].lower(), quote(text)),
        *(lambda text: repr(text)[1:-1], lambda text: json.dumps(text)[1:-1]),
    ]
    for _ in range(100):
        secret = "k" + "".join(rng.choices("aZ09 /+=%@:$&'\"\\é", k=10)) + "z"
        redactor = Redactor([("A_KEY", secret)])
        assert {redactor.without_values(f"<{each(secret)}>") for each in encodings} == {"<***>"}, secret


def test_ordinary_messages_stay_as_they_are():
    variables = {
        "PWD": "/srv/app",
        "KEY_FILE": "/srv/app",
        "MAX_TOKENS": "100000",
        "USE_AUTH": "enabled",
        "TOKENIZERS_PARALLELISM": "parallel",
        "AUTHOR": "Tolstoy",
        "SORT_KEY": "name",
        "DB_PASSWORD": "test",
        "DATABASE_URL": "postgres://postgres:postgres@db/app",
    }
    text = (
        "Is the latest name in /srv/app? Tolstoy enabled 100000 parallel R&D calls to postgres. Basic "
        "authentication failed at http://[::1]:80/@bob and https://h:8443/@bob. Did you mean https://h/a? "
        "Ask bob@example.com about issue #4, or ssh://git@h/a.git. It must match ^a?b$. Give password=."
    )
    assert Redactor(variables.items()).redact(text) == text


@pytest.mark.parametrize(
    "piece", ["://", "://a:", "a", "?a", "%3F", "%3A%2F%2Fa%3A", "\\", "pwd='", "Basic a", "...", "%25"]
)
def test_no_text_makes_it_quadratic(piece):
    """At this size, quadratic work would take far longer than a test may."""
    secrets = ["\\" * 30 + "x", "%" * 30 + "x", "a" * 40 + "x"]
    redactor = Redactor(("A_KEY", each) for each in secrets)
    assert redactor.redact(f"://a:{piece * (200_000 // len(piece))} {secrets[2]}").endswith(" ***")


async def test_what_an_mcp_server_prints_as_it_dies_is_passed_on_without_secrets(connect, capfd):
    script = 'echo "No luck with $SERVICE_KEY, $2 or $3" >&2'
    command = ["sh", "-c", script, "sh", "--token", "zq7-token", "postgres://app:zq8@db/app"]
    with pytest.raises(perdure.ConfigError):
        async with connect(augments=[MCP(command, env={"SERVICE_KEY": "zq9-key"})]):
            pass
    assert "No luck with ***, *** or postgres://app:***@db/app\n" in capfd.readouterr().err


@pytest.mark.parametrize(
    "text",
    [
        "{'api_key': 'HIDDEN', 'order': 'A-1234'}",
        '{"accessToken":"HIDDEN","key":"order-42"}',
        r'{"body": "{\"password\": \"HIDDEN\", \"user\": \"alice\"}"}',
        "Client(client_secret='HIDDEN', idempotency_key='abcdef', max_tokens=4096, token=None)",
        "{'Authorization': b'HIDDEN'}",
        "X-Api-Key: HIDDEN was refused. Invalid token: expired",
        "sent api_key=HIDDEN, and got 401",
    ],
    ids=range(7),  # pytest puts the id in the environment, where it would be taken for a secret
)
async def test_a_field_that_is_named_as_a_credential_is_hidden(connect, text):
    @workflow
    async def failing(ctx: Context) -> None:
        raise RuntimeError(text.replace("HIDDEN", "from-a-vault-123"))

    async with connect(failing) as rt:
        state = await (await rt.start(failing)).wait()
    assert text.replace("HIDDEN", "***") in state.reason


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"redact": ["hunter2"]}, "redact= is no function"),
        ({"policy": [perdure.block_tools]}, "block_tools itself"),
        ({"policy": perdure.cap_calls}, "cap_calls itself"),
        ({"agents": perdure.App()}, "app.connect"),
    ],
)
async def test_a_guard_that_is_given_wrongly_is_refused_at_once(options, message):
    with pytest.raises(perdure.ConfigError, match=message):
        async with perdure.connect("memory://", **options):
            pass
