"""What lies between a model and its server: the framing of events, proxies and certificates."""

import asyncio
import json
import ssl
import subprocess
import sys
import threading
from contextlib import aclosing
from dataclasses import replace

import pytest

from perdure.infrastructure.providers.server_events import EventDecoder
from perdure.kernel.core.errors import ModelError
from tests.providers.wires import CHAT, KEY, ask, model_for
from tests.support.model_server import HangUp, ModelServer, model_server

FRAMED = (
    b': a comment\n\nevent: one\ndata: {"text":\ndata: "\xc3\xa9\xe2\x80\xa8"}\n\n'
    b'id: 7\r\ndata:{"n": 2}\r\n\r\ndata: [DONE]\n\ndata: {"cut'
)


@pytest.mark.parametrize("size", [1, 2, 7, len(FRAMED)])
def test_events_are_the_same_wherever_the_network_cuts_them(size):
    decoder = EventDecoder()
    chunks = (FRAMED[start : start + size] for start in range(0, len(FRAMED), size))
    assert [event for chunk in chunks for event in decoder.feed(chunk)] == [{"text": "é\u2028"}, {"n": 2}]


async def test_a_request_goes_through_the_proxy_in_the_environment(wire, server, monkeypatch):
    with model_server() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.replace("//", "//ann:secret@"))
        for no_proxy, taker in (("", proxy), ("127.0.0.1", server)):
            monkeypatch.setenv("no_proxy", no_proxy)
            monkeypatch.setenv("NO_PROXY", no_proxy)
            taker.answer(wire.reply("Hello"))
            async with aclosing(model_for(wire, server)) as model:
                await ask(model)
    [proxied], [direct] = proxy.requests, server.requests
    assert proxied.path == server.url + direct.path
    assert proxied.headers["proxy-authorization"] == "Basic YW5uOnNlY3JldA=="
    assert json.loads(proxied.raw) == direct.body


async def test_a_certificate_is_checked_against_those_in_the_environment(wire, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -days 1"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*make.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    accept = ModelServer.get_request

    def accept_with_tls(self):
        connection, address = accept(self)
        return context.wrap_socket(connection, server_side=True), address

    monkeypatch.setattr(ModelServer, "get_request", accept_with_tls)
    with model_server() as server:
        server.url = server.url.replace("http:", "https:")
        async with aclosing(model_for(wire, server)) as model:
            with pytest.raises(ModelError, match=r"(?i)certificate"):
                await ask(model)
        assert not server.requests

        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        server.answer(wire.reply("Hello"))
        async with aclosing(model_for(wire, server)) as model:
            assert (await ask(model)).blocks[0].text == "Hello"


async def test_a_kept_connection_that_the_server_closes_as_it_is_used_costs_no_attempt(wire, server, model):
    server.answer(wire.reply("One"), HangUp(), wire.reply("Two"))
    assert [(await ask(model)).blocks[0].text for _ in range(2)] == ["One", "Two"]
    server.answer(HangUp(), HangUp())
    with pytest.raises(ModelError, match="no whole reply"):
        await ask(model)


@pytest.mark.slow
async def test_calls_at_once_are_not_held_to_the_http_librarys_hundred_connections(wire, server, model):
    all_came = threading.Barrier(110, timeout=20)

    def judge(body):
        all_came.wait()
        return wire.reply("Hello")

    server.judge = judge
    await asyncio.gather(*(ask(model) for _ in range(all_came.parties)))
    assert len({request.client_port for request in server.requests}) == all_came.parties


async def test_a_reply_is_whole_at_its_last_event_though_the_server_keeps_the_body_open(server):
    server.answer(replace(CHAT.reply("Hello"), end="silent"))
    async with aclosing(model_for(CHAT, server, timeout=5)) as model:
        assert (await ask(model)).usage.output_tokens == 10


async def test_a_users_client_needs_no_aiohttp_and_survives_a_drop_after_the_last_event(server, monkeypatch):
    import openai

    monkeypatch.setitem(sys.modules, "aiohttp", None)
    server.answer(replace(CHAT.reply("Hello"), end="broken"), HangUp())
    async with openai.AsyncOpenAI(api_key=KEY, base_url=server.url) as client:
        model = CHAT.model_class(CHAT.name, client=client)
        assert (await ask(model)).blocks[0].text == "Hello"
        with pytest.raises(ModelError, match="disconnected") as caught:
            await ask(model)
    assert not caught.value.reached
