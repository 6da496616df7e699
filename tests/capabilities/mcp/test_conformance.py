"""The official conformance suite, against `MCP` in a runtime.

The suite starts a command for each scenario. Ours only hands the scenario to this process, which plays the
application and the person.
"""

import asyncio
import json
import sys
import traceback

import httpx2
import pytest
from mcp.client.oauth import InMemoryOAuthStore, OAuthApp, jwt_bearer

import perdure
from perdure.capabilities import MCP
from tests.capabilities.mcp.shop import clerk
from tests.support import mcp_conformance

COMMAND = """
import os, _socket, sys
line = _socket.socket()
line.connect(("127.0.0.1", int(sys.argv[1])))
scenario = os.environ["MCP_CONFORMANCE_SCENARIO"]
line.sendall(f"{scenario} {sys.argv[2]} {os.environ.get('MCP_CONFORMANCE_CONTEXT', '{}')}\\n".encode())
line.recv(1)
"""
ARGUMENTS = {"add_numbers": '{"a":2,"b":3}'}
WRONG_ISSUER = "auth/2025-03-26-oauth-metadata-backcompat"
"""Its metadata names another issuer than the one that it is published for, which RFC 8414 has us refuse."""


async def issuer_of(url):
    """The suite gives out client ids without their issuer, which whoever registers a client knows."""
    auth = OAuthApp("tests", store=InMemoryOAuthStore()).auth(url, user_id="tests")
    return (await auth.discover()).authorization_server.issuer


def from_identity_provider(context):
    async def assertion(grant):
        form = {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:id-jag",
            "subject_token_type": "urn:ietf:params:oauth:token-type:id_token",
            "subject_token": context["idp_id_token"],
            "client_id": context["idp_client_id"],
            "audience": grant.issuer,
            "resource": grant.resource,
        }
        async with httpx2.AsyncClient() as http:
            return (await http.post(context["idp_token_endpoint"], data=form)).json()["access_token"]

    return jwt_bearer(assertion)


async def oauth_for(scenario, url, context):
    if not scenario.startswith("auth/"):
        return False
    if scenario == "auth/basic-cimd":
        document = "https://conformance-test.local/client-metadata.json"  # only named, and never fetched
        return {"client_metadata_url": document, "redirect_uri": "http://127.0.0.1:47615/callback"}
    if "client_id" not in context:
        return True
    oauth = {"issuer": await issuer_of(url), "client_id": context["client_id"]}
    if "private_key_pem" in context:
        oauth |= {"private_key": context["private_key_pem"], "algorithm": context["signing_algorithm"]}
    else:
        oauth["client_secret"] = context["client_secret"]
    if "client-credentials" in scenario:
        oauth["grant"] = "client_credentials"
    if "cross-app-access" in scenario:
        oauth["grant"] = from_identity_provider(context)
    return oauth


async def as_a_person(rt, run):
    while not (state := await run.wait()).status.ended:
        [request] = state.requests
        assert request.kind == "question", request.prompt
        answer = {}
        if request.prompt.startswith("Sign in"):
            link = next(word for word in request.prompt.split() if word.startswith("http"))
            async with httpx2.AsyncClient() as browser:
                answer = (await browser.get(link)).headers["location"]
        await rt.answer(request.id, answer)
    return await run.result()


async def play(scenario, url, context):
    agent = clerk(MCP(url=url, oauth=await oauth_for(scenario, url, context)))
    async with perdure.connect("memory://", agents=[agent]) as rt:
        said = []
        if "sign_in" in agent.tools:
            said.append(await as_a_person(rt, await rt.start(agent, "sign_in")))
        for name in [name for name in agent.tools if name != "sign_in"][:1]:
            said.append(await as_a_person(rt, await rt.start(agent, f"{name}:{ARGUMENTS.get(name, '')}")))
        return said


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_the_client_passes_the_conformance_suite(tmp_path):
    outcomes = {}
    one_at_a_time = asyncio.Lock()

    async def on_scenario(reader, writer):
        scenario, url, context = (await reader.readline()).decode().split(" ", 2)
        try:
            async with one_at_a_time:
                outcomes[scenario] = await play(scenario, url, json.loads(context))
        except Exception:
            outcomes[scenario] = f"{scenario}: {traceback.format_exc()}"
        finally:
            writer.close()

    (tmp_path / "command.py").write_text(COMMAND)
    async with await asyncio.start_server(on_scenario, "127.0.0.1", 0) as listener:
        command = f"{sys.executable} -IS {tmp_path / 'command.py'} {listener.sockets[0].getsockname()[1]}"
        report = await asyncio.to_thread(mcp_conformance.check_client, command, "--suite", "all")
    assert list(report.problems) == [WRONG_ISSUER], report.problems
    assert len(report.passed) == 25
    # The suite judges only what it was sent.
    refused = {scenario: said for scenario, said in outcomes.items() if "NotExecuted" in str(said)}
    assert set(refused) == {WRONG_ISSUER, "auth/resource-mismatch", "auth/scope-retry-limit"}, refused
    assert "has a different issuer" in refused[WRONG_ISSUER][0]
    assert [said for said in outcomes.values() if isinstance(said, str)] == []
