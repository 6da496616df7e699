"""The methods from which a chat is drawn."""

import base64

import pytest

import perdure
from perdure import Agent, OutcomeUnknown, tool
from perdure.serving.gateway import threads
from perdure.testing import FunctionModel, call
from tests.serving.served import served
from tests.support.waiting import reaches

THREAD = {"agent": "desk", "thread": "t"}


@tool
def wire(cents: int) -> str:
    raise OutcomeUnknown("The bank did not answer about account 77.")


def reply(messages):
    if messages[-1].text == "Break":
        raise ValueError("Account 77 is missing.")
    return call("wire", cents=77) if messages[-1].text == "Pay" else "Noted."


desk = Agent("desk", model=FunctionModel(reply), tools=[wire])


@pytest.fixture
async def rt(tmp_path, monkeypatch):
    monkeypatch.setenv("PERDURE_ENCRYPTION_KEY", "a secret that only these tests know")
    url = f"sqlite:///{tmp_path}/chat.db"
    async with perdure.connect(url, agents=[desk]) as rt:
        yield rt


@pytest.fixture
async def site(rt):
    async with served(rt) as site:
        yield site


async def say(client, words, thread="t", until="run.completed"):
    run = await client.call("runs.start", agent="desk", input=words, thread=thread)
    if until:
        await client.until(run["id"], until)
    return run["id"]


async def test_titles_are_searched_though_encrypted_and_only_among_ones_own(site, tmp_path, monkeypatch):
    alice, bob, owner = [await site.client(name) for name in ("alice", "bob", "owner")]
    first = await say(alice, "Where is my\n  Kettle?")
    await say(alice, "And my toaster?")
    await alice.call("threads.fork", **THREAD, at=f"{first}/input", to="copy")
    await say(alice, "Hello", "other")
    await say(bob, "A kettle for Bob")

    async def found(client, search):
        page = await client.call("threads.list", search=search)
        return [(each["thread"], each["title"]) for each in page["items"]]

    assert await found(alice, "kettle WHERE") == [
        ("copy", "Where is my Kettle?"),
        ("t", "Where is my Kettle?"),
    ]
    assert await found(alice, "other") == [("other", "Hello")]
    assert await found(alice, "bob") == []
    assert await found(owner, "@bob") == [("@bob~t", "A kettle for Bob")]
    assert not any(b"Kettle" in file.read_bytes() for file in tmp_path.glob("chat.db*") if file.is_file())

    monkeypatch.setattr(threads, "MAX_SEARCHED", 1)
    page = await alice.call("threads.list", search="kettle", limit=1)
    assert page["items"] == []
    page = await alice.call("threads.list", search="kettle", limit=1, after=page["next"])
    assert [each["thread"] for each in page["items"]] == ["copy"]


async def test_a_thread_tells_of_its_queue_its_failures_its_doubts_and_its_writers(rt, site):
    alice, owner = await site.client("alice"), await site.client()
    await say(owner, "Break", "@alice~t", "run.failed")
    paying = await say(alice, "Pay", until="request.opened")
    await reaches(await rt.get(f"@alice~{paying}"), "blocked")
    queued = [await say(alice, words, until=None) for words in ("One", "Two")]
    before = await alice.call("threads.get", **THREAD)
    assert before["current"]["id"] == paying
    assert [(each["run_id"], each["text"]) for each in before["queued"]] == [
        *zip(queued, ["One", "Two"], strict=True)
    ]

    for id in (queued[0], paying):
        await alice.call("runs.cancel", id=id)
    await alice.until(queued[1], "run.completed")
    after = await alice.call("threads.get", **THREAD)
    assert (after["current"], after["queued"]) == (None, [])
    assert [each["tool"] for each in after["doubts"]] == ["wire"]
    assert after["version"] != before["version"]

    transcript = await alice.call("threads.transcript", **THREAD)
    written = [(each["writer"]["id"], each["text"]) for each in transcript["items"] if each["writer"]]
    assert written == [("owner", "Break"), ("alice", "Pay"), ("alice", "Two")]
    assert [each["status"] for each in transcript["runs"]] == ["failed", "cancelled", "completed"]
    assert [each["failure"]["type"] for each in transcript["items"] if each["failure"]] == ["OutcomeUnknown"]
    for secret in ("ccount 77", "cents", "@alice~"):
        assert secret not in str([before, after, transcript])
    whole = await owner.call("threads.transcript", agent="desk", thread="@alice~t")
    assert "Account 77" in whole["runs"][0]["reason"]


async def test_an_attachment_is_described_and_given_only_through_its_own_thread(site):
    alice, bob = await site.client("alice"), await site.client("bob")
    data = base64.b64encode(b"a,b\n1,2\n").decode()
    run = await say(alice, [{"type": "file", "name": "sums.csv", "media_type": "text/csv", "data": data}])
    await say(alice, "Thanks")
    await say(bob, "Hello")
    transcript = await alice.call("threads.transcript", **THREAD)
    assert transcript["items"][0]["attachments"] == [
        {"name": "sums.csv", "media_type": "text/csv", "size": 8}
    ]
    assert data not in str(transcript)
    assert (await alice.call("threads.attachment", **THREAD, message=f"{run}/input"))["data"] == data
    assert (
        await alice.send("threads.attachment", **THREAD, message=f"{run}/input", index=1)
    ).status_code == 404
    assert (await bob.send("threads.attachment", **THREAD, message=f"@alice~{run}/input")).status_code == 404
