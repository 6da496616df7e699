"""Each refusal gets the code that tells the runtime what to do, and none shows a secret."""

import base64
import logging
import socket
import time
import traceback
from email.utils import formatdate

import pytest

from perdure.kernel.core.errors import ModelError
from tests.providers.wires import CHAT, KEY, MESSAGES, RESPONSES, ask, model_for
from tests.support.model_server import Status, Stream


def error(message="No", **fields):
    return {"error": {"message": message, **fields}}


async def failure(model) -> ModelError:
    with pytest.raises(ModelError) as caught:
        await ask(model)
    return caught.value


REFUSALS = [
    (Status(400, error("Unknown field")), "model_error", False),
    (Status(404, error("No such model")), "model_error", False),
    (Status(501, error()), "model_error", False),
    (Status(401, error()), "model_auth", False),
    (Status(403, error()), "model_auth", False),
    (Status(400, [error("API key not valid. Please pass a valid API key.")]), "model_auth", False),
    (Status(429, error(type="rate_limit_error")), "rate_limited", True),
    (Status(429, error("Too many tokens for this context window this minute")), "rate_limited", True),
    (Status(429, error(code="insufficient_quota")), "quota_exhausted", False),
    (Status(429, error(details={"error_code": "enforced_spend_limit_reached"})), "quota_exhausted", False),
    (Status(402, error(type="billing_error")), "quota_exhausted", False),
    (Status(400, error("Your credit balance is too low")), "quota_exhausted", False),
    (Status(400, error("prompt is too long: 210000 tokens > 200000 maximum")), "context_overflow", False),
    (Status(400, error(code="context_length_exceeded")), "context_overflow", False),
    (Status(400, error(type="exceed_context_size_error")), "context_overflow", False),
    (Status(413, "<html>Too large</html>"), "context_overflow", False),
    (Status(400, error("Input tokens exceed the configured limit of 272000")), "context_overflow", False),
    (Status(400, error("Invalid 'input[0]': maximum input length is 8192")), "context_overflow", False),
    (Status(500, error("input (700 tokens) is too large to process")), "context_overflow", False),
    (Status(429, error("Request too large for gpt-4o on tokens per min (TPM)")), "context_overflow", False),
    (Status(500, error("image input is not supported - hint: provide the mmproj")), "model_error", False),
    (Status(500, error("The image service has crashed")), "model_unavailable", True),
    (Status(408), "model_unavailable", True),
    (Status(500, {"error": "the runner crashed"}), "model_unavailable", True),
    (Status(502, "<html>Bad gateway</html>"), "model_unavailable", True),
    (Status(529, error(type="overloaded_error")), "model_unavailable", True),
    (Status(500, error(), {"x-should-retry": "false"}), "model_unavailable", False),
]


async def test_each_refusal_has_its_code_and_the_sdk_never_retries(server, model):
    for count, (answer, code, retryable) in enumerate(REFUSALS, 1):
        server.answer(answer)
        got = await failure(model)
        assert (got.code, got.retryable, len(server.requests)) == (code, retryable, count), answer


async def test_an_overload_is_not_blamed_on_the_base_url(server, model):
    for answer in [Status(529, error(type="overloaded_error")), Status(503)]:
        server.answer(answer)
        said = str(await failure(model))
        assert "The provider is busy" in said and "base URL" not in said


async def test_the_providers_wait_is_handed_to_the_runtime_and_not_slept(server, model):
    hints = [
        ({"retry-after": "500"}, 500),
        ({"retry-after-ms": "1500", "retry-after": "2"}, 1.5),
        ({"retry-after": formatdate(time.time() + 3600, usegmt=True)}, pytest.approx(3600, abs=120)),
        ({"retry-after": "-3"}, 0),
        ({"retry-after": "nan"}, None),
        ({"retry-after": "soon"}, None),
    ]
    for headers, seconds in hints:
        server.answer(Status(429, error(), headers))
        assert (await failure(model)).retry_after == seconds, headers


async def test_geminis_wait_is_read_from_the_body(server):
    details = [{"@type": "QuotaFailure"}, {"retryDelay": "37s"}]
    server.answer(Status(429, [error("You exceeded your current quota", code=429, details=details)]))
    got = await failure(model_for(CHAT, server))
    assert (got.code, got.retry_after) == ("rate_limited", 37)


@pytest.mark.parametrize(
    ("wire", "event", "code"),
    [
        (MESSAGES, {"type": "error", **error(type="rate_limit_error")}, "rate_limited"),
        (MESSAGES, {"type": "error", **error(type="invalid_request_error")}, "model_error"),
        (RESPONSES, {"type": "response.failed", "response": error(code="server_error")}, "model_unavailable"),
        (RESPONSES, {"type": "response.failed", "response": error(code="invalid_prompt")}, "model_error"),
        (RESPONSES, {"type": "error", "code": "rate_limit_exceeded", "message": "No"}, "rate_limited"),
        (RESPONSES, {"type": "error", **error(code="context_length_exceeded")}, "context_overflow"),
        (CHAT, {"error": "the runner crashed"}, "model_unavailable"),
        (CHAT, {"object": "error", "code": 400, "message": "No"}, "model_error"),
    ],
)
async def test_an_error_event_under_status_200_is_classed_by_its_name(server, model, event, code):
    server.answer(Stream([event]))
    assert (await failure(model)).code == code


async def test_a_server_that_is_down_is_named_and_worth_retrying(wire, server):
    # Bound but not listening: the port is ours, and refuses connections.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        got = await failure(model_for(wire, server, base_url=url))
    assert (got.code, got.retryable) == ("model_unavailable", True)
    assert url in str(got) and wire.name in str(got)


async def test_a_key_that_the_server_quotes_reaches_no_error_or_log(server, model, caplog):
    caplog.set_level(logging.DEBUG)
    server.answer(Status(401, error(f"Incorrect API key provided: {KEY}")))
    got = await failure(model)
    assert "Incorrect API key" in str(got)
    assert got.__context__ is None and got.__cause__ is None
    assert KEY not in "".join(traceback.format_exception(got)) + caplog.text + repr(model)


async def test_a_password_in_the_url_is_sent_as_basic_auth_and_shown_nowhere(wire, server, caplog):
    caplog.set_level(logging.DEBUG)
    url = server.url.replace("//", "//ann:hunter%402@") + wire.suffix
    model = model_for(wire, server, base_url=url, api_key=None)
    token = base64.b64encode(b"ann:hunter@2").decode()
    server.answer(Status(401, error(f"Wrong password hunter@2 in {token}")))
    shown = str(await failure(model)) + caplog.text + repr(model)
    assert server.requests[0].headers["authorization"] == f"Basic {token}"
    assert "hunter" not in shown and token not in shown


async def test_a_huge_error_page_is_shortened_and_keeps_its_advice(server, model):
    server.answer(Status(502, "<p>Bad gateway</p>" * 10_000))
    message = str(await failure(model))
    assert len(message) < 1_200 and message.endswith("base URL.")
