"""Tokens for a service and for each person."""

import asyncio
import logging
import socket
import sys
from contextlib import suppress
from dataclasses import replace

import httpx2 as httpx
import pytest

import perdure
from perdure import Caller, ConfigError, ToolContext
from perdure.capabilities import MCP
from tests.capabilities.mcp.shop import SECRET, clerk, next_request, working
from tests.support import markers
from tests.support.fleet import ROOT
from tests.support.waiting import eventually, logged

ALICE, BOB = Caller("alice"), Caller("bob")


def service(shop, secret=SECRET):
    oauth = {"grant": "client_credentials", "issuer": shop.origin, "client_id": "us", "client_secret": secret}
    return MCP(url=shop.url, oauth=oauth)


async def signs_in(shop, rt, calls, caller=None, as_person="the owner"):
    run = await rt.start("clerk", calls, caller=caller)
    request = await next_request(run)
    assert request.to == (caller and caller.id)
    await rt.answer(request.id, shop.sign_in(request.prompt, as_person), by=caller)
    return run


async def whoami(rt, caller=None):
    run = await rt.start("clerk", "whoami", caller=caller)
    return await run.result() if (await run.wait()).status.ended else "nobody"


async def test_a_service_gets_its_token_and_renews_it(shop):
    shop.guards = ["*"]
    async with working("memory://", service(shop)) as rt:
        assert await whoami(rt) == "the service with [secret]"
        shop.tokens.clear()
        assert await whoami(rt, ALICE) == "the service with [secret]"
    for server, problem in [
        (service(shop, "a-wrong-secret"), "invalid_client"),
        (MCP(url=shop.url), "oauth="),
    ]:
        with pytest.raises(ConfigError, match=problem) as caught:
            async with working("memory://", server):
                pass
        assert "a-wrong-secret" not in str(caught.value)


async def test_a_call_that_is_lost_after_its_token_was_renewed_is_in_doubt(shop):
    shop.guards = ["tools/call"]
    shop.drops_calls = True
    async with working("memory://", service(shop)) as rt:
        shop.tokens.clear()
        assert (await next_request(await rt.start("clerk", "whoami"))).kind == "doubt"
    assert shop.calls == ["whoami"]


@pytest.mark.slow
async def test_each_caller_has_tokens_of_their_own_which_are_sealed_and_forgotten(
    shop, postgres, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    shop.guards = ["tools/call"]
    key = {"encryption_key": "0123456789" * 4}
    async with working(postgres, MCP(url=shop.url, oauth=True), **key) as rt:
        runs = [await signs_in(shop, rt, "whoami", each, each.id.title()) for each in (ALICE, BOB)]
        assert [await run.result() for run in runs] == ["Alice with [secret]", "Bob with [secret]"]
        seen = repr([event.data for run in runs for event in await logged(run)])
    async with working(postgres, MCP(url=shop.url, oauth=True), **key) as rt:
        shop.tokens.clear()  # so that the refresh token is used
        assert await whoami(rt, ALICE) == "Alice with [secret]"
        assert await whoami(rt.tenant("another"), ALICE) == "nobody"
        async with perdure.connect(postgres, settings=key) as without_the_code:
            await without_the_code.forget("alice")
        assert await whoami(rt, ALICE) == "nobody"
        assert await whoami(rt, BOB) == "Bob with [secret]"
    stored = await markers.stored({"url": postgres}, tmp_path)
    for token in shop.issued:
        assert token not in seen + caplog.text
        assert not markers.holding(stored, token)
    assert shop.calls == ["whoami"] * 4


WORKER = """
import asyncio, sys
from perdure.capabilities import MCP
from tests.capabilities.mcp.shop import working

async def main():
    async with working(sys.argv[1], MCP(url=sys.argv[2], oauth=True, effects={"whoami": "read"})):
        await asyncio.Future()

asyncio.run(main())
"""


@pytest.mark.slow
async def test_a_killed_worker_loses_neither_a_sign_in_nor_a_rotated_refresh_token(
    shop, database, cached_bytecode
):
    shop.guards = ["tools/call"]
    server = MCP(url=shop.url, oauth=True, effects={"whoami": "read"})
    async with working(database, server) as rt:
        question = await next_request(await rt.start("clerk", "whoami", id="r", caller=ALICE))
    async with perdure.connect(database, worker=False) as rt:
        await rt.answer(question.id, shop.sign_in(question.prompt, "Alice"), by=ALICE)
    # Each worker dies as it first uses the token that it has got: by the code, and then by a renewal.
    for issued in (2, 4):
        worker = await asyncio.create_subprocess_exec(
            sys.executable, "-c", WORKER, database, shop.url, cwd=ROOT
        )

        def kill(worker=worker):
            with suppress(ProcessLookupError):
                worker.kill()

        shop.on_token = kill
        try:
            await worker.wait()
        finally:
            kill()
        assert (worker.returncode, len(shop.issued)) == (-9, issued)
        shop.tokens.clear()
    async with working(database, server) as rt:
        run = await rt.get("r")
        assert await run.result() == "Alice with [secret]"  # the shop takes each refresh token only once
        assert len(await logged(run, "request.opened")) == 1
    assert len(shop.issued) == 6


async def test_the_operators_browser_ends_their_sign_in_and_nobody_elses(shop, monkeypatch):
    shop.guards = ["tools/call"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        redirect_uri = f"http://127.0.0.1:{free.getsockname()[1]}/{{issuer_hash}}/callback"
    monkeypatch.setattr("perdure.capabilities.mcp.sign_in.REDIRECT_URI", redirect_uri)
    server = MCP(url=shop.url, oauth={"redirect_uri": redirect_uri})
    async with working("memory://", server) as rt, httpx.AsyncClient(trust_env=False) as browser:

        async def visit(address):
            with suppress(httpx.ConnectError):
                return (await browser.get(address)).text

        owners, bobs = [await rt.start("clerk", "whoami", caller=each) for each in (None, BOB)]
        own, his = await next_request(owners), await next_request(bobs)
        passed_on = shop.sign_in(his.prompt, "the owner")
        assert "as the answer" in await eventually(lambda: visit(passed_on))
        assert not shop.issued
        assert "You are signed in" in await visit(shop.sign_in(own.prompt, "the owner"))
        assert await owners.result() == "the owner with [secret]"
        assert await rt.requests() == [his]


@pytest.mark.parametrize(("in_groups", "expected"), [(False, "not used in a group"), (True, "Alice with")])
async def test_a_persons_account_is_closed_in_a_group_by_default(shop, in_groups, expected):
    shop.guards = ["tools/call"]
    server = MCP(url=shop.url, oauth={"in_groups": in_groups})

    async def in_a_group(ctx: ToolContext) -> str:
        return await server.tools[0].invoke(replace(ctx, in_group=True), {})

    async with perdure.connect("memory://", agents=[clerk(server, tools=[in_a_group])]) as rt:
        assert expected in await (await signs_in(shop, rt, "whoami in_a_group", ALICE, "Alice")).result()


async def test_a_wrong_address_is_asked_for_again_and_no_ends_the_call(shop):
    shop.guards = ["tools/call"]
    async with working("memory://", MCP(url=shop.url, oauth=True)) as rt:
        alices, bobs = [await rt.start("clerk", "whoami", caller=each) for each in (ALICE, BOB)]
        hers, his = await next_request(alices), await next_request(bobs)
        await rt.answer(his.id, shop.sign_in(hers.prompt, "Alice"), by=BOB)
        again = await next_request(bobs, his)
        assert again.prompt.startswith("That did not work")
        await rt.answer(again.id, "No", by=BOB)
        assert "NotExecuted: The person did not sign in" in await bobs.result()
    assert not shop.calls and not shop.issued


@pytest.mark.slow
async def test_a_list_that_needs_a_sign_in_is_read_as_an_owner_and_kept(shop, database):
    shop.guards = ["*"]
    async with working(database, MCP(url=shop.url, oauth=True)) as rt:
        assert "until an owner" in await (await rt.start("clerk", "sign_in", caller=ALICE)).result()
        assert await (await signs_in(shop, rt, "sign_in whoami")).result() == "the owner with [secret]"
    async with working(database, MCP(url=shop.url, oauth=True)) as rt:
        assert await (await signs_in(shop, rt, "whoami", ALICE, "Alice")).result() == "Alice with [secret]"
    async with working("memory://", MCP(url=shop.url, oauth={"tools_from": "anyone"})) as rt:
        assert await (await signs_in(shop, rt, "sign_in whoami", BOB, "Bob")).result() == "Bob with [secret]"
    async with working("memory://", MCP(url=shop.url, oauth=True, approval=["whoareyou"])) as rt:
        assert "UnknownTool" in await (await signs_in(shop, rt, "sign_in whoami")).result()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"oauth": {"client_id": "us", "client_secret": SECRET}}, "issuer"),
        ({"oauth": {"clientSecret": SECRET}}, "clientSecret"),
        ({"oauth": SECRET}, "Give True"),
        ({"oauth": {"grant": "client_credentials"}}, "client_secret"),
        ({"oauth": True, "headers": {"Authorization": SECRET}}, "without an Authorization header"),
    ],
)
def test_options_that_cannot_work_are_refused_without_their_secrets(options, problem):
    with pytest.raises(ConfigError, match=problem) as caught:
        MCP(url="http://127.0.0.1/mcp", **options)
    assert SECRET not in str(caught.value)
