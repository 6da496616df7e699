"""Filters, batches and briefings over the gateway."""

import json

import pytest

import perdure
from perdure import Caller
from perdure.serving import Gateway
from perdure.testing import settle
from tests.governance.test_finding import asker, parent, waiter
from tests.serving.served import served


@perdure.workflow
async def confirming(ctx) -> str:
    return await ctx.ask("Sure?", to="alice")


@pytest.fixture
async def rt():
    async with perdure.connect("memory://", agents=[asker, parent, waiter, confirming]) as rt:
        yield rt


@pytest.fixture
async def site(rt):
    async with served(Gateway(rt)) as site:
        yield site


async def test_an_owner_finds_and_cancels_by_filter(rt, site):
    owner = await site.client()
    for id in "abc":
        await rt.start(waiter, id=id, metadata={"batch": id != "c"})
    await settle(rt)
    filters = {"metadata": json.dumps({"batch": True}), "since": 60, "until": "2999-01-01T00:00:00Z"}
    assert [each["id"] for each in (await owner.call("runs.list", **filters))["items"]] == ["b", "a"]
    for mistake in (
        {"metadata": "[" * 5000},
        {"metadata": "7"},
        {"since": -5},
        {"since": "2030-01-01T00:00"},
    ):
        assert (await owner.send("runs.cancel_all", **mistake)).status_code == 422
    assert (await owner.call("runs.cancel_all", dry_run=True, **filters))["done"] == ["b", "a"]
    # At this rate one run fills the time of a call.
    first = await owner.call("runs.cancel_all", metadata={"batch": True}, force=True, rate=0.01)
    assert (first["done"], first["next"]) == (["b"], "b")
    assert (await owner.call("runs.cancel_all", after="b", force=True, **filters))["done"] == ["a"]
    assert [each.id for each in await rt.runs(status="waiting")] == ["c"]
    assert (await owner.call("runs.resume_all", code="error"))["done"] == []


async def test_metadata_reaches_an_addressee_and_never_the_runs_own_caller(rt, site):
    alice, desk = await site.client("alice"), await site.client("dee", roles=["desk"])
    options = {"caller": Caller("alice"), "metadata": {"risk": "high"}}
    [request] = (await (await rt.start(parent, "asker", thread="@alice~t", **options)).wait()).requests
    [own] = (await (await rt.start(confirming, **options)).wait()).requests

    briefing = await desk.call("requests.get", id=request.id)
    assert (briefing["agent"], briefing["input"]) == ("parent", "asker")
    assert (briefing["request"]["root"], briefing["request"]["metadata"]) == (request.root, {"risk": "high"})
    assert (await desk.send("runs.get", id=request.root)).status_code == 404

    seen = [await alice.call(method) for method in ("runs.list", "requests.list")]
    seen += [await alice.call("requests.get", id=own.id), await alice.call("runs.tree", id=request.root)]
    assert "high" not in json.dumps(seen)
    assert (await alice.send("requests.get", id=request.id)).status_code == 403
    assert (await alice.send("runs.list", metadata='{"risk": "high"}')).status_code == 403
    assert [each["id"] for each in (await alice.call("runs.list", since=60))["items"]] == [request.root]
