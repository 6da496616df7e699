"""The real bot library against a Bot API on loopback."""

import asyncio
import logging
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

import pytest

import perdure
from perdure import Agent, Approval, ConfigError, Context, Image, tool, workflow
from perdure.capabilities import Memories
from perdure.serving import Telegram
from perdure.serving.channels import wording
from perdure.testing import FunctionModel, call
from tests.serving.test_channels import serving
from tests.support.bot_api import SECRET, TOKEN, BotAPI, Refusal
from tests.support.waiting import eventually

OWNER, USER, OTHER, STRANGER, GROUP = 1, 2, 3, 9, -100
USERS = {OWNER: "owner", USER: "user", OTHER: "user"}


@pytest.fixture
def api():
    with BotAPI() as api:
        yield api


@pytest.fixture
def bot(api):
    @asynccontextmanager
    async def bot(agent, token=TOKEN, **options):
        channel = Telegram(token, agent=agent, users=USERS, groups=[GROUP], base_url=api.url, **options)
        async with (
            perdure.connect("memory://", agents=[agent], settings={"poll": 0.02}) as rt,
            serving(rt, channel),
        ):
            yield rt

    return bot


def recite(messages):
    return "heard " + "+".join(each.text for each in messages if each.role == "user")


echo = Agent("echo", model=FunctionModel(recite))


def paying(paid, approval=True):
    @tool(approval=approval)
    async def pay(account: str) -> str:
        paid.append(account)
        return "paid"

    def reply(messages):
        last = messages[-1]
        return f"result: {last.text}" if last.role == "tool" else call("pay", account=last.text)

    return Agent("payer", model=FunctionModel(reply), tools=[pay])


async def test_each_chat_has_its_thread_and_strangers_get_nothing(api, bot):
    async with bot(echo, tenant="acme") as rt:
        api.write(STRANGER, photo=api.photo(b"x"))
        for user, text in [(OWNER, "a"), (USER, "b"), (OWNER, "c")]:
            api.write(user, text)
        await api.shown(OWNER, "a+c")
        await api.shown(USER, "b")
        assert [len(await each.runs()) for each in (rt, rt.tenant("acme"))] == [0, 3]
    assert [api.texts(each) for each in (OWNER, USER, STRANGER)] == [
        ["heard a", "heard a+c"],
        ["heard b"],
        [],
    ]
    assert "getFile" not in dict(api.calls)


async def test_a_forgotten_user_loses_their_cursor_and_can_write_afresh(api):
    channel = Telegram(TOKEN, agent=echo, users=USERS, base_url=api.url)
    async with perdure.connect("memory://", agents=[echo], settings={"poll": 0.02}) as rt:
        async with serving(rt, channel):
            api.write(USER, "a")
            await api.shown(USER, "heard a")
            await rt.forget(f"telegram:{USER}")
            api.write(USER, "b")
            await api.shown(USER, "heard b")
        await rt.forget(f"telegram:{USER}")
        cursors = await rt._store.backend.register.find("default", "delivery", "", 10)
        assert {int(slip.key.split()[-1]) for slip in cursors} == {OWNER, OTHER}


async def test_in_a_group_members_share_neither_history_nor_trust(api, bot):
    @workflow
    async def who(ctx: Context, text: str) -> str:
        return f"{text} {ctx.caller.id} {ctx.caller.trust} in {ctx.thread}"

    async with bot(who) as rt:
        api.write(OWNER, "not for the bot", chat=GROUP)
        api.write(OWNER, "@test_bot elsewhere", chat=-200)
        api.write(STRANGER, "@test_bot hello", chat=GROUP)
        api.write(OWNER, "@test_bot anonymous", chat=GROUP, sender_chat={"id": GROUP, "type": "supergroup"})
        api.write(OWNER, "@Test_Bot one", chat=GROUP)
        first = await api.shown(GROUP, "one telegram:1 owner")
        api.write(USER, "two", chat=GROUP, reply_to_message=first)
        await api.shown(GROUP, "two telegram:2 user")
        assert len({run.thread for run in await rt.runs()}) == len(await rt.runs()) == len(api.sent) == 2


async def test_each_topic_is_a_thread_and_gets_its_own_answers(api, bot):
    async with bot(echo):
        for topic, text, heard in [(77, "a", "heard a"), (88, "b", "heard b"), (77, "c", "heard a+c")]:
            api.write(OWNER, f"@test_bot {text}", chat=GROUP, message_thread_id=topic, is_topic_message=True)
            await api.shown(GROUP, heard)
        api.write(OWNER, "@test_bot d", chat=GROUP, message_thread_id=5)  # a reply, outside any topic
        await api.shown(GROUP, "heard d")
    topics = [given.get("message_thread_id") for method, given in api.calls if method == "sendMessage"]
    assert topics == ["77", "88", "77", None]


@pytest.mark.parametrize("in_groups", [False, True])
async def test_a_group_gets_no_private_memories_even_through_a_child(api, bot, in_groups):
    def reply(messages):
        if messages[-1].text == "Remember":
            return call("memory_store", text="Skips dinner on clinic days")
        return "shown " + " ".join(each.text for each in messages)

    inner = Agent("inner", model=FunctionModel(reply), augments=[Memories(in_groups=in_groups)])

    def pass_on(messages):
        return messages[-1].text if messages[-1].role == "tool" else call("inner", input=messages[-1].text)

    async with bot(Agent("outer", model=FunctionModel(pass_on), tools=[inner])):
        api.write(USER, "Remember")
        await api.shown(USER, "Stored")
        api.write(USER, "@test_bot dinner?", chat=GROUP)
        assert ("clinic" in (await api.shown(GROUP, "dinner?"))["text"]) == in_groups
        api.write(USER, "dinner?")
        assert "clinic" in (await api.shown(USER, "dinner?"))["text"]


async def test_the_largest_photo_reaches_the_model_and_other_files_are_declined(api, bot):
    def look(messages):
        [image] = [block for block in messages[-1].blocks if isinstance(block, Image)]
        return f"{messages[-1].text} {image.data.hex()} {image.media_type}"

    async with bot(Agent("eye", model=FunctionModel(look))) as rt:
        api.write(USER, photo=api.photo(b""))
        api.write(USER, caption="read this", document={"file_id": "d", "file_unique_id": "d"})
        api.write(USER, caption="what?", photo=api.photo(b"\xff\xd8\x00"))
        await api.shown(USER, "what?")
        assert api.texts(USER) == [wording.NO_PHOTO, wording.UNREADABLE, "what? ffd800 image/jpeg"]
        assert len(await rt.runs()) == 1


@pytest.mark.slow
async def test_a_long_answer_arrives_whole_and_as_plain_text_through_429s_and_502s(api, bot):
    text = "<b>*x_ 😀😀😀 line\n" * 700 + "end"
    refusals = [None, Refusal(429, "Too Many Requests", retry_after=1), None, Refusal(502, "Bad Gateway")]

    def fault(method, parameters):
        if method == "sendMessage" and refusals and (refusal := refusals.pop(0)):
            raise refusal

    api.fault = fault
    async with bot(Agent("long", model=FunctionModel(lambda messages: text))):
        api.write(USER, "go")
        await api.shown(USER, "end")
    assert "".join(api.texts(USER)) == text and not refusals
    assert all("parse_mode" not in each for _, each in api.calls)
    assert "true" in dict(api.calls)["sendMessage"]["link_preview_options"]


@pytest.mark.parametrize(
    "refusal",
    [
        Refusal(403, "Forbidden: bot was blocked by the user"),
        Refusal(400, "Bad Request: chat not found"),
        Refusal(429, "Too Many Requests", retry_after=3600),
    ],
    ids=["blocked", "deleted", "flooded"],
)
async def test_a_chat_that_takes_nothing_holds_up_no_other(api, bot, refusal):
    tries = []

    def fault(method, parameters):
        if parameters.get("chat_id") == str(USER) and not tries:
            tries.append(parameters)
            raise refusal

    api.fault = fault
    async with bot(echo):
        api.write(USER, "a")
        await eventually(lambda: tries)
        for text in "bcd":
            api.write(OTHER, text)
            await api.shown(OTHER, f"{text}" if text == "b" else f"+{text}")
        assert api.texts(USER) == []
        if refusal.body["error_code"] != 429:
            api.write(USER, "back")
            await api.shown(USER, "back")
            assert api.texts(USER) == ["heard a+back"]


async def test_only_an_owner_sees_and_settles_an_approval_without_an_addressee(api, bot):
    paid = []
    async with bot(paying(paid)):
        api.write(USER, "@test_bot acct\u202e7", chat=GROUP)
        asked = await api.shown(OWNER, "Allow pay?")
        await api.shown(GROUP, wording.WAITING)
        keys = api.buttons(asked)
        assert "acct\\u202e7" in asked["text"] and "telegram:2" in asked["text"]
        for user in (USER, OTHER, STRANGER):
            assert await api.press(user, asked, "Approve") == wording.NOT_YOURS
        for junk in ["x", "req_none:0", keys["Deny"][:-1] + "7", keys["Deny"][:-1] + "-1"]:
            assert await api.press(OWNER, asked, data=junk) in (wording.SETTLED, wording.NOT_YOURS)
        assert paid == []
        assert await api.press(OWNER, {**asked}, data=keys["Approve"]) == "Approve: done."
        await api.shown(GROUP, "result: paid")
        assert await api.press(OWNER, asked, data=keys["Deny"]) == wording.SETTLED
    assert paid == ["acct\u202e7"] and not api.buttons(asked)
    assert api.texts(GROUP) == [wording.WAITING, "result: paid"] and api.texts(USER) == []


async def test_an_addressed_approval_goes_to_its_addressee_who_may_deny(api, bot):
    paid = []
    async with bot(paying(paid, Approval(to=f"telegram:{OTHER}"))):
        api.write(USER, "acct")
        asked = await api.shown(OTHER, "Allow pay?")
        assert await api.press(USER, asked, "Approve") == wording.NOT_YOURS
        await api.press(OTHER, asked, "Deny")
        await api.shown(USER, "result:")
    assert paid == [] and api.texts(OWNER) == []


async def test_questions_are_answered_by_button_or_by_reply(api, bot):
    @workflow
    async def order(ctx: Context, text: str) -> dict:
        size = await ctx.ask("Size?", Literal["small", "large" * 20], to=ctx.caller.id)
        count = await ctx.ask("How many?", int, to=ctx.caller.id)
        return {"size": size[:5], "count": count, "note": await ctx.ask("Note?", to=ctx.caller.id)}

    async with bot(order) as rt:
        api.write(USER, "go")
        await api.press(USER, await api.shown(USER, "Size?"), "large" * 20)
        asked = await api.shown(USER, "How many?")
        api.write(USER, "some", reply_to_message=asked)
        await api.shown(USER, "does not fit")
        api.write(USER, "3", reply_to_message=asked)
        api.write(USER, "12", reply_to_message=await api.shown(USER, "Note?"))
        await api.shown(USER, '"size": "large",\n  "count": 3,\n  "note": "12"')
        api.write(USER, "4", reply_to_message=asked)
        await api.shown(USER, wording.SETTLED)
        assert len(await rt.runs()) == 1


async def test_an_owner_settles_a_doubt(api, bot):
    tries = []

    @tool
    async def wire() -> str:
        tries.append(1)
        if len(tries) == 1:
            raise perdure.OutcomeUnknown("lost")
        return "wired"

    @workflow
    async def send(ctx: Context, text: str) -> str:
        return await ctx.call(wire)

    async with bot(send):
        api.write(USER, "go")
        await api.press(OWNER, await api.shown(OWNER, "may or may not"), "Run it again")
        await api.shown(USER, "wired")


async def test_cancel_ends_the_senders_runs_and_nobody_elses(api, bot):
    async with bot(paying([])) as rt:
        for user in (USER, OTHER):
            api.write(user, "acct")
            await api.shown(user, wording.WAITING)
        api.write(USER, "/cancel")
        await api.shown(USER, wording.CANCELLED)
        api.write(USER, "/cancel")
        await api.shown(USER, wording.IDLE)
        assert sorted(run.status for run in await rt.runs()) == ["cancelled", "waiting"]


async def test_a_failure_is_told_without_internals_and_the_answer_follows_a_resume(api, bot):
    broken = ["password=hunter2"]

    @workflow
    async def fragile(ctx: Context, text: str) -> str:
        if broken:
            raise RuntimeError(broken[0])
        return "mended"

    async with bot(fragile) as rt:
        api.write(USER, "go")
        await api.shown(USER, "went wrong")
        [run] = await rt.runs()
        broken.clear()
        await (await rt.get(run.id)).resume()
        await api.shown(USER, "mended")
    assert api.texts(USER) == [wording.FAILED.format(run=run.id), "mended"]


@pytest.mark.slow
async def test_the_token_is_in_no_log_at_any_level(api, bot, caplog):
    caplog.set_level(logging.DEBUG)
    refusals = {name: Refusal(500, f"No /bot{TOKEN}/") for name in ("getMe", "sendMessage")}

    def fault(method, parameters):
        if method in refusals:
            raise refusals.pop(method)

    api.fault = fault
    async with bot(echo):
        api.write(USER, caption="hi", photo=api.photo(b"x"))
        await api.shown(USER, "heard")
    async with bot(echo, token=f"{TOKEN}wrong"):
        await eventually(lambda: "rejects the bot's token" in caplog.text)
    assert "/bot7000:***/sendMessage" in caplog.text and SECRET not in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"token": SECRET}, "token is malformed"),
        ({"users": {}}, "names nobody"),
        ({"users": {"@name": "user"}}, "numeric ids"),
        ({"users": {1: "admin"}}, "owner"),
        ({"groups": [5]}, "numeric ids"),
    ],
)
def test_a_wrong_option_is_named(api, change, message):
    with pytest.raises(ConfigError, match=message) as raised:
        Telegram(**{"token": TOKEN, "agent": echo, "users": USERS, "base_url": api.url, **change})
    assert SECRET not in str(raised.value)


GATEWAY = """
import asyncio, sys, perdure, uvicorn
from perdure.serving import Telegram, create_app

async def main(url, token, base_url):
    async with perdure.connect(url, worker=False, settings={"poll": 0.05}) as rt:
        app = create_app(rt, channels=[Telegram(token, agent="echo", users={1: "owner"}, base_url=base_url)])
        await uvicorn.Server(uvicorn.Config(app, host="127.0.0.1", port=0, log_level="warning")).serve()

asyncio.run(main(*sys.argv[1:]))
"""


@pytest.mark.slow
async def test_after_a_kill_nothing_runs_twice_and_what_finished_meanwhile_arrives(api, tmp_path):
    url, processes = f"sqlite:///{tmp_path}/chat.db", []

    def launch():
        command = [sys.executable, "-c", GATEWAY, url, TOKEN, api.url]
        processes.append(subprocess.Popen(command, cwd=Path(__file__).parents[2]))

    def never_confirm(method, parameters):
        if "offset" in parameters:
            raise Refusal(502, "Bad Gateway")

    try:
        async with perdure.connect(url, agents=[echo]):
            launch()
            api.write(OWNER, "a")
            await api.shown(OWNER, "heard a")
            api.write(OWNER, "/help")  # which is answered only once that delivery is recorded
            await api.shown(OWNER, wording.HELP)
        async with perdure.connect(url, worker=False) as client:
            await eventually(lambda: not api.updates)
            api.fault = never_confirm
            api.write(OWNER, "b")
            await eventually(lambda: client.runs(status="queued"))
        processes[0].kill()
        await asyncio.to_thread(processes[0].wait)
        assert len(api.updates) == 1
        async with perdure.connect(url, agents=[echo]) as rt:
            await rt.run(echo, "c", thread="telegram:7000:1")
            api.fault = lambda method, parameters: None
            launch()
            api.write(OWNER, "d")
            await api.shown(OWNER, "+d")
            assert len(await rt.runs()) == 4
        assert api.texts(OWNER) == ["heard a", wording.HELP, "heard a+b", "heard a+b+c", "heard a+b+c+d"]
    finally:
        for process in processes:
            process.kill()
            process.wait()
