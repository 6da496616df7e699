"""Azure, Bedrock, Vertex, Gemini and OpenRouter, keys that refresh, and a user's own client."""

import asyncio
import json
import os
import socket
import sys
import threading

import pytest
from pydantic import SecretStr

import perdure
from perdure import Agent, HostedTool, Retry, tool
from perdure.infrastructure.providers.anthropic import AnthropicModel
from perdure.infrastructure.providers.azure import AzureModel
from perdure.infrastructure.providers.bedrock import BedrockClaudeModel
from perdure.infrastructure.providers.resolve import resolve
from perdure.infrastructure.providers.vertex import VertexClaudeModel
from perdure.kernel.core.errors import ConfigError, ModelError
from perdure.kernel.llm.client import GenerationOptions
from tests.providers import clouds
from tests.providers.clouds import (
    AZURE,
    BEDROCK,
    BEDROCK_CLAUDE,
    CLOUDS,
    FOUNDRY,
    GEMINI,
    OPENROUTER,
    VERTEX,
    VERTEX_CLAUDE,
    frame,
    framed,
    token_of,
)
from tests.providers.wires import CHAT, KEY, MESSAGES, RESPONSES, Call, ask, model_for, recorded, user
from tests.support.model_server import Status, Stream

AT_ONCE = Retry(attempts=3, initial=0)


def each_of(*cases):
    return pytest.mark.parametrize("cloud", cases, ids=lambda cloud: cloud.model)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, no_provider_settings, server):
    """Point every provider at the server. A look-up of any other host is stopped, and fails the test."""
    strays = []
    look_up = socket.getaddrinfo

    def guarded(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strays.append(host)
            raise OSError("Only loopback may be reached.")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    for name, value in clouds.addresses(server.url).items():
        monkeypatch.setenv(name, value)
    yield
    assert strays == []


@pytest.fixture
def tokens(monkeypatch, server, tmp_path):
    """A token service, whose valid tokens are all that the model's server accepts."""
    with clouds.token_service() as service:
        for name, value in clouds.identities(service.url, tmp_path).items():
            monkeypatch.setenv(name, value)
        server.refusal = lambda request: (
            None if token_of(request) in service.valid else Status(401, "Expired.")
        )
        yield service


async def outlive_a_token(model, cloud, server, tokens):
    """Run three steps, with every token expiring after the first. Gives the run's usage."""

    @tool(effect="read")
    async def get_weather(city: str) -> str:
        """Look the weather up."""
        if city == "Paris":
            tokens.expire()
        return "Sunny"

    again = Call(raw='{"city": "Rome"}', id="label_2")
    server.answer(cloud.reply("", Call(), signature="SIGNED"), cloud.reply("", again), cloud.reply("Sunny."))
    agent = Agent("a", model=model, tools=[get_weather], retries=Retry(attempts=1))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        run = await rt.start(agent, "Weather?")
        assert await run.result() == "Sunny."
        usage = (await run.state()).usage
    assert [request.path for request in server.requests] == [cloud.path] * 3
    assert server.last.get("model") == cloud.sent_as
    assert "SIGNED" in json.dumps(server.last)
    # OpenRouter alone takes content in parts, where its breakpoints go.
    assert cloud is OPENROUTER or len(cloud.wire.check(server.last)) == 2
    return usage


@each_of(*CLOUDS)
@pytest.mark.slow
async def test_a_run_outlives_the_token_that_its_cloud_gave(cloud, server, tokens):
    usage = await outlive_a_token(cloud.model, cloud, server, tokens)
    first, second, third = map(token_of, server.requests)
    assert first != second == third
    assert (usage.input_tokens, usage.cache_read_tokens) == (300, 180) and usage.cost > 0
    model = resolve(cloud.model)
    assert model.qualified_name == cloud.model and model.priced and model.context_window >= 128_000
    assert model.server_url.startswith(server.url) and model.key_digest == resolve(cloud.model).key_digest


@each_of(*CLOUDS, GEMINI, OPENROUTER)
async def test_a_run_outlives_the_key_that_a_function_gave(cloud, server, tokens, monkeypatch):
    for name in ("GEMINI_API_KEY", "OPENROUTER_API_KEY"):
        monkeypatch.setenv(name, KEY)

    def key():
        assert threading.current_thread() is not threading.main_thread()
        return tokens.issue()

    model = type(resolve(cloud.model))(cloud.model.partition(":")[2], api_key=key)
    assert (await outlive_a_token(model, cloud, server, tokens)).cost > 0
    await model.aclose()


@pytest.mark.parametrize(
    ("cloud", "variable", "header"),
    [
        (AZURE, "AZURE_OPENAI_API_KEY", "api-key"),
        (FOUNDRY, "ANTHROPIC_FOUNDRY_API_KEY", "x-api-key"),
        (BEDROCK_CLAUDE, "AWS_BEARER_TOKEN_BEDROCK", "authorization"),
        (BEDROCK, "AWS_BEARER_TOKEN_BEDROCK", "authorization"),
        (GEMINI, "GOOGLE_API_KEY", "authorization"),
        (OPENROUTER, "OPENROUTER_API_KEY", "authorization"),
    ],
)
async def test_a_fixed_key_is_the_only_secret_sent(cloud, variable, header, server, monkeypatch, tmp_path):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "SECRET")
    for name in ("OPENAI_CUSTOM_HEADERS", "ANTHROPIC_CUSTOM_HEADERS"):
        monkeypatch.setenv(name, "X-Gateway: SECRET")
    (tmp_path / ".env").write_text(f"{variable}={KEY}")
    server.answer(cloud.reply("Hi"))
    await ask(resolve(cloud.model))
    (request,) = server.requests
    assert request.path == cloud.path and "SECRET" not in str(request.headers)
    sent = {name: value for name, value in request.headers.items() if "key" in name or "auth" in name}
    assert sent == {header: f"Bearer {KEY}" if header == "authorization" else KEY}


async def test_a_key_does_not_follow_a_redirect(server):
    server.answer(Status(307, "", {"Location": f"{server.url}/elsewhere"}))
    with pytest.raises(ModelError, match="HTTP 307"):
        await ask(AzureModel("gpt-5.5", api_key=KEY))
    assert len(server.requests) == 1


@each_of(AZURE, BEDROCK_CLAUDE, VERTEX)
async def test_calls_at_once_share_one_token_and_no_error_quotes_it(cloud, server, tokens):
    tokens.expire()
    server.refusal = lambda request: Status(403, {"Message": f"Refused {token_of(request)}"})
    model = resolve(cloud.model)
    errors = await asyncio.gather(*(ask(model) for _ in range(5)), return_exceptions=True)
    assert tokens.issued == 1
    assert all(error.code == "model_auth" and "Refused ***" in str(error) for error in errors)


@pytest.mark.parametrize(
    ("cloud", "advice"), [(AZURE, "az login"), (BEDROCK, "aws sso login"), (VERTEX, "gcloud auth")]
)
async def test_a_run_without_credentials_says_how_to_get_them(cloud, advice, server):
    agent = Agent("a", model=cloud.model, retries=Retry(initial=0))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        with pytest.raises(perdure.RunFailed, match=f"could not get its credentials.*{advice}"):
            await rt.run(agent, "Hi")
    assert server.requests == []


async def test_a_key_function_that_fails_once_costs_no_run(wire, server):
    keys = [KEY, "two\nlines", None]

    async def key():
        return keys.pop()

    server.answer(wire.reply("Hi"))
    agent = Agent("a", model=model_for(wire, server, api_key=key), retries=AT_ONCE)
    async with perdure.connect("memory://", agents=[agent]) as rt:
        assert await rt.run(agent, "Hello") == "Hi"
    assert [request.headers["authorization"] for request in server.requests] == [f"Bearer {KEY}"]


async def test_an_error_in_mid_stream_does_not_quote_a_functions_key(server):
    server.answer(Stream([{"error": {"code": 401, "message": f"Bad {KEY}"}}]))
    with pytest.raises(ModelError, match=r"Bad \*\*\*"):
        await ask(model_for(CHAT, server, api_key=lambda: KEY))


async def test_an_arn_is_signed_as_it_is_sent(server, tokens):
    server.answer(BEDROCK_CLAUDE.reply("Hi"))
    await ask(BedrockClaudeModel("arn:aws:bedrock:eu-west-1:1:application-inference-profile/a1"))
    assert server.requests[0].path.startswith(
        "/model/arn:aws:bedrock:eu-west-1:1:application-inference-profile%2Fa1/"
    )


@pytest.mark.parametrize(
    ("end", "code"),
    [
        (frame({"message": "Slow down"}, "exception", "throttlingException"), "rate_limited"),
        (frame({"message": "Input is too long"}, "exception", "validationException"), "context_overflow"),
        (frame({"message": "Oops"}, "exception", "modelStreamErrorException"), "model_unavailable"),
        (frame({})[:-1] + b"?", "model_unavailable"),
        (frame({})[:20], "model_unavailable"),
    ],
    ids=["throttled", "too long", "crashed", "bad checksum", "cut off"],
)
async def test_bedrocks_stream_can_fail_half_way(server, end, code):
    server.answer(framed(MESSAGES.without_end(MESSAGES.reply("Hi")), end))
    with pytest.raises(ModelError) as caught:
        await ask(BedrockClaudeModel("claude", api_key=KEY))
    assert caught.value.code == code


async def test_bedrock_prices_a_call_by_its_profile_and_not_by_the_name_in_the_reply(server):
    events = json.loads(json.dumps(MESSAGES.reply("Hi").events))
    events[0]["message"]["model"] = "claude-sonnet-4-6"
    costs = []
    for name in ("global.anthropic.claude-sonnet-4-6", "us.anthropic.claude-sonnet-4-6", "an-unlisted-arn"):
        server.answer(framed(events))
        costs.append((await ask(BedrockClaudeModel(name, api_key=KEY))).usage.cost)
    everywhere, regional, unlisted = costs
    assert everywhere < regional == unlisted


def own_client(cloud, url, **settings):
    import anthropic
    import openai

    settings |= {"max_retries": 5}
    if cloud is AZURE:
        return openai.AsyncAzureOpenAI(api_key=KEY, azure_endpoint=url, api_version="preview", **settings)
    if cloud is FOUNDRY:
        return anthropic.AsyncAnthropicFoundry(api_key=KEY, base_url=f"{url}/anthropic", **settings)
    if cloud is BEDROCK_CLAUDE:
        return anthropic.AsyncAnthropicBedrock(api_key=KEY, base_url=url, **settings)
    if cloud is VERTEX_CLAUDE:
        place = {"project_id": "acme", "region": "europe-west1"}
        return anthropic.AsyncAnthropicVertex(access_token=KEY, base_url=f"{url}/v1", **place, **settings)
    return openai.AsyncOpenAI(
        api_key=KEY, base_url=url + cloud.path.removesuffix("/chat/completions"), **settings
    )


@each_of(AZURE, FOUNDRY, BEDROCK_CLAUDE, VERTEX_CLAUDE, VERTEX)
async def test_a_users_client_is_neither_closed_nor_left_to_retry(cloud, server):
    async with own_client(cloud, server.url) as client:
        model = type(resolve(cloud.model))(cloud.model.partition(":")[2], client=client)
        server.answer(Status(503, f"No {KEY}"), Status(503, ""), cloud.reply("Hi"))
        with pytest.raises(ModelError, match=r"503: No \*\*\*"):
            await ask(model)
        assert len(server.requests) == 1
        agent = Agent("a", model=model, retries=AT_ONCE)
        async with perdure.connect("memory://", agents=[agent]) as rt:
            assert await rt.run(agent, "Hello") == "Hi"
        await model.aclose()
        assert not client.is_closed() and client.max_retries == 5
    request = server.requests[-1]
    assert request.path == ("/openai/responses?api-version=preview" if cloud is AZURE else cloud.path)
    assert KEY in str(request.headers)


async def test_a_bedrock_client_may_have_middleware(server):
    async def passing(request, call_next):
        return await call_next(request)

    server.answer(BEDROCK_CLAUDE.reply("Hi"))
    async with own_client(BEDROCK_CLAUDE, server.url, middleware=[passing]) as client:
        assert (await ask(BedrockClaudeModel("claude", client=client))).blocks[0].text == "Hi"


@each_of(BEDROCK_CLAUDE, VERTEX_CLAUDE)
async def test_claude_is_asked_as_anthropics_own_client_asks_it(cloud, server):
    name = cloud.model.partition(":")[2]
    betas = {"anthropic-beta": "one, two"}
    server.answer(cloud.reply("Hi"), cloud.reply("Hi"))
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    async with own_client(cloud, server.url, default_headers=betas) as client:
        await (await client.messages.create(model=name, messages=messages, max_tokens=9, stream=True)).close()
    model = type(resolve(cloud.model))(name, api_key=KEY, headers=betas)
    await ask(model, system="", tools=(), options=GenerationOptions(max_tokens=9, cache=False))
    theirs, ours = server.requests
    assert (ours.path, ours.body) == (theirs.path, theirs.body)


@pytest.mark.parametrize("kind", [BedrockClaudeModel, VertexClaudeModel])
async def test_claude_is_cached_by_breakpoints_on_blocks(kind, server):
    cloud = BEDROCK_CLAUDE if kind is BedrockClaudeModel else VERTEX_CLAUDE
    search = HostedTool("anthropic", {"type": "web_search_20250305", "name": "web_search"})
    server.answer(cloud.reply("Hi"))
    await ask(kind("claude", api_key=KEY), tools=[search.spec])
    body = server.last
    assert "cache_control" in body["system"][-1] and "cache_control" in body["messages"][-1]["content"][-1]
    assert "cache_control" not in body and ("tools" in body) == (kind is VertexClaudeModel)


async def test_openrouter_gets_its_reasoning_back_and_says_what_it_charged(server, monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    text = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    sealed = {"type": "reasoning.encrypted", "data": "SEALED", "id": "c1"}
    call = {"index": 0, "id": "c1", "function": {"name": "get_weather", "arguments": "{}"}}
    deltas = [
        {"reasoning": "Let me ", "reasoning_details": [text | {"text": "Let me ", "signature": ""}]},
        {"reasoning": "see.", "reasoning_details": [text | {"text": "see."}]},
        {"reasoning_details": [text | {"signature": "SIGNED"}, sealed]},
        {"tool_calls": [call], "reasoning_details": None},
    ]
    counts = {"prompt_tokens": 9, "completion_tokens": 1, "cost": 0.25}
    counts["cost_details"] = {"upstream_inference_cost": 2}
    refusal = {
        "message": "Provider returned error",
        "metadata": {"raw": "Invalid `signature` in `thinking` block"},
    }
    server.answer(CHAT.stream(deltas, "tool_calls", counts), Status(400, {"error": refusal}))
    server.answer(CHAT.stream([{"content": "Hi"}], "stop", counts | {"is_byok": True}))
    model = resolve(OPENROUTER.model)
    options = GenerationOptions(effort="high")
    first = await ask(model, options=options)
    second = await ask(model, user("Hi"), *recorded(first), options=options)
    assert (first.usage.cost, second.usage.cost) == (0.25, 2.25)
    system, _, reply, result = server.requests[1].body["messages"]
    assert reply["reasoning_details"] == [text | {"text": "Let me see.", "signature": "SIGNED"}, sealed]
    assert "cache_control" in system["content"][0] and "cache_control" in result["content"][0]
    assert server.last["reasoning"] == {"effort": "high"} and "SIGNED" not in json.dumps(server.last)


async def test_azures_429_says_how_long_to_wait(server):
    server.answer(Status(429, {"error": {"code": "429"}}, {"retry-after-ms": "1500"}), RESPONSES.reply("Hi"))
    with pytest.raises(ModelError) as caught:
        await ask(AzureModel("gpt-5.5", api_key=KEY, base_url=f"{server.url}/openai/v1/"))
    assert (caught.value.code, caught.value.retry_after) == ("rate_limited", 1.5)
    assert server.requests[0].path == AZURE.path


@pytest.mark.parametrize(
    ("model", "place", "url"),
    [
        ("bedrock:claude", "", "https://bedrock-runtime.us-east-2.amazonaws.com"),
        ("vertex:claude", "global", "https://aiplatform.googleapis.com/v1/projects/acme/locations/global"),
        (
            "vertex:claude",
            "us-east5",
            "https://us-east5-aiplatform.googleapis.com/v1/projects/acme/locations/us-east5",
        ),
    ],
)
def test_a_clouds_address_follows_from_its_region(model, place, url, monkeypatch):
    for name in ("AWS_ENDPOINT_URL_BEDROCK_RUNTIME", "AWS_REGION", "VERTEX_BASE_URL"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", place)
    with open(os.environ["AWS_CONFIG_FILE"], "w") as file:
        file.write("[default]\nregion = us-east-2\n")
    assert resolve(model).server_url == url


@pytest.mark.parametrize(
    ("model", "variable", "value", "advice"),
    [
        ("azure:gpt", "AZURE_OPENAI_ENDPOINT", "", "Set AZURE_OPENAI_ENDPOINT"),
        ("bedrock:claude", "AWS_REGION", "", "no region. Set AWS_REGION"),
        ("bedrock:claude", "AWS_REGION", "a/b", "no valid name"),
        ("vertex:gemini", "GOOGLE_CLOUD_PROJECT", "", "Set GOOGLE_CLOUD_PROJECT"),
        ("vertex:gemini", "GOOGLE_CLOUD_LOCATION", "", "Set GOOGLE_CLOUD_LOCATION"),
        ("gemini:gemini", "GEMINI_API_KEY", "", "Set GEMINI_API_KEY"),
        ("openrouter:a/b", "OPENROUTER_API_KEY", "", "Set OPENROUTER_API_KEY"),
    ],
)
def test_a_setting_that_is_missing_is_named(model, variable, value, advice, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ConfigError, match=advice):
        resolve(model)


def test_an_identity_that_the_library_would_not_see_is_refused(tmp_path):
    (tmp_path / ".env").write_text("AWS_PROFILE=staging")
    with pytest.raises(ConfigError, match="Set AWS_PROFILE in the environment"):
        resolve("bedrock:claude")


@pytest.mark.parametrize(
    ("extra", "module"), [("azure", "azure.identity"), ("bedrock", "botocore"), ("vertex", "google.auth")]
)
def test_a_missing_library_names_its_extra(extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigError, match=rf"its \[{extra}\] extra"):
        resolve(f"{extra}:name")


async def test_a_client_that_cannot_work_is_refused(server):
    async with own_client(BEDROCK_CLAUDE, server.url) as client:
        with pytest.raises(ConfigError, match="AnthropicModel takes AsyncAnthropic"):
            AnthropicModel("claude", client=client)
        with pytest.raises(ConfigError, match="to that client"):
            BedrockClaudeModel("claude", client=client, api_key=KEY)


async def answer_of(model):
    agent = Agent("a", model=model, retries=AT_ONCE)
    async with perdure.connect("memory://", agents=[agent]) as rt:
        return await rt.run(agent, "Hi")


@pytest.mark.parametrize(
    ("cloud", "path"),
    [
        (AZURE, "/openai/deployments/gpt/chat/completions?api-version=2025-01-01-preview"),
        (AZURE, "/openai/deployments/gpt"),
        (AZURE, "/openai/responses?api-version=2025-04-01-preview"),
        (AZURE, "/openai/v1/responses"),
        (FOUNDRY, "/anthropic/v1/messages"),
    ],
)
async def test_azure_takes_the_target_uri_of_a_deployment(cloud, path, server, monkeypatch):
    for name in ("AZURE_OPENAI_ENDPOINT", "ANTHROPIC_FOUNDRY_BASE_URL"):
        monkeypatch.setenv(name, server.url + path)
    for name in ("AZURE_OPENAI_API_KEY", "ANTHROPIC_FOUNDRY_API_KEY"):
        monkeypatch.setenv(name, KEY)
    server.answer(cloud.reply("Hello"))
    assert await answer_of(cloud.model) == "Hello"
    assert [request.path for request in server.requests] == [cloud.path]


def test_azure_keeps_a_host_or_a_gateways_path_that_looks_like_the_api():
    for url in ("http://openai", "http://gateway/openai/team"):
        assert AzureModel("gpt", base_url=url, api_key=KEY).server_url == f"{url}/openai/v1"


@pytest.mark.parametrize("key", [SecretStr(KEY), lambda: SecretStr(KEY)], ids=["fixed", "function"])
async def test_a_key_may_be_a_secret_str(key, server):
    server.answer(Status(401, f"{KEY} is wrong."))
    with pytest.raises(perdure.RunFailed, match="is wrong") as failed:
        await answer_of(AnthropicModel("claude", base_url=server.url, api_key=key))
    assert KEY in str(server.requests[0].headers) and KEY not in str(failed.value)


async def test_a_key_function_that_returns_no_text_is_told_what_it_returned(server):
    with pytest.raises(perdure.RunFailed, match="it returned bytes"):
        await answer_of(AnthropicModel("claude", base_url=server.url, api_key=KEY.encode))


async def test_a_package_that_a_client_lacks_is_no_outage(server, monkeypatch):
    import anthropic

    monkeypatch.setitem(sys.modules, "boto3", None)
    keys = {"aws_access_key": "AKIA", "aws_secret_key": KEY, "aws_region": "us-east-1"}
    async with anthropic.AsyncAnthropicBedrock(base_url=server.url, **keys) as client:
        with pytest.raises(perdure.RunFailed, match=r"model_error.*boto3.*Install it"):
            await answer_of(BedrockClaudeModel("claude", client=client))


def test_a_models_class_is_refused_where_the_agent_is_defined():
    with pytest.raises(ConfigError, match=r"AzureModel\(\.\.\.\)"):
        Agent("a", model=AzureModel)
    with pytest.raises(ConfigError, match="<class"):
        perdure.Router([AzureModel])
