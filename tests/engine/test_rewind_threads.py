"""`run.rewind` of agents: what the model is shown, then and later."""

import pytest

from perdure import Agent, Context, tool, workflow
from perdure.testing import FunctionModel, call
from tests.support.waiting import logged

paid = []
replies = []
shown = []


@pytest.fixture(autouse=True)
def fresh():
    for each in (paid, replies, shown):
        each.clear()


@tool
async def pay(cents: int, currency: str = "EUR") -> str:
    paid.append(cents)
    return f"receipt {len(paid)}"


def reply(messages):
    shown.append(words(messages))
    return replies.pop(0)


def words(messages):
    return [each.text or "(call)" for each in messages]


clerk = Agent("clerk", model=FunctionModel(reply), tools=[pay])


@workflow
async def desk(ctx: Context) -> str:
    await ctx.call(clerk, "First", thread="talk")
    return await ctx.call(clerk, "Second", thread="talk")


@pytest.fixture
async def rt(connect):
    async with connect(clerk, desk) as rt:
        yield rt


async def said(rt, text, *script):
    replies.extend(script)
    run = await rt.start("clerk", text, thread="t")
    await run.result()
    return run


async def rewound(run, to, *script):
    replies.extend(script)
    again = await run.rewind(to=to)
    await again.wait()
    return again


async def test_the_thread_shows_the_newest_branch_alone_and_loses_no_other_turn(rt):
    await said(rt, "Hello", "Hi.")
    run = await said(rt, "Pay", call("pay", cents=5), "Wrong.")
    await said(rt, "Thanks", "Welcome.")
    answer = (await logged(run, "model.completed"))[1].seq
    again = await rewound(run, answer, "Better.")
    around = ["Hello", "Hi.", "Thanks", "Welcome.", "Pay", "(call)", "receipt 1"]
    assert (await again.result(), shown[-1]) == ("Better.", around)
    assert (await again.state()).usage.tokens < (await run.state()).usage.tokens
    assert await again.prompt(1) == await run.prompt(1)

    await rewound(run, 1, call("pay", cents="5", currency="EUR"), "Best.")
    last = await said(rt, "Bye", "Bye.")
    assert shown[-1] == words((await last.prompt()).messages) == [*around, "Best.", "Bye"]
    assert words((await again.prompt(2)).messages) == around
    history = await rt.history(clerk, "t")
    assert words(history) == [*around, "Best.", "Bye", "Bye."]
    assert words(await rt.history(clerk, "t", before=history[3].id)) == around[:3]
    assert paid == [5]


async def test_a_reply_whose_calls_had_not_finished_is_kept_and_its_calls_are_answered(rt):
    run = await said(rt, "Pay", [call("pay", cents=5), call("pay", cents=6)], "Wrong.")
    await rewound(run, (await logged(run, "tool.started"))[0].seq, "Right.")
    assert (shown[-1], paid) == (["Pay", "(call)", "receipt 1", "receipt 2"], [5, 6])


async def test_a_model_that_asks_for_a_kept_call_gets_its_result_and_must_insist_on_a_second(rt):
    run = await said(rt, "Pay", call("pay", cents=5), "Wrong.")
    answer = (await logged(run, "model.completed"))[1].seq
    again = await rewound(run, answer, call("pay", cents=5), call("pay", cents=5), "Twice.")
    assert "receipt 1" in shown[-1][-1]
    [request] = (await again.state()).requests
    assert paid == [5]
    await rt.approve(request.id)
    assert (await again.result(), paid) == ("Twice.", [5, 5])


async def test_a_later_turn_does_not_repeat_a_call_that_only_the_old_branch_shows(rt):
    run = await said(rt, "Pay", call("pay", cents=5), "Paid.")
    await rewound(run, 1, "Are you sure?")
    await said(rt, "Yes", call("pay", cents=5), "Paid.")
    assert "receipt 1" in shown[-1][-1]
    assert paid == [5]


async def test_a_childs_named_thread_shows_one_branch_too(rt):
    replies.extend(["One.", "Wrong."])
    run = await rt.start(desk)
    await run.result()
    again = await rewound(run, (await logged(run, "child.started"))[1].seq, "Right.")
    assert (await again.result(), shown[-1]) == ("Right.", ["First", "One.", "Second"])
    await rewound(run, 1, "Anew.", "Last.")
    assert shown[-1] == ["First", "Anew.", "Second"]


async def test_a_summary_of_the_old_branch_is_not_shown(connect):
    wordy = Agent("clerk", model=FunctionModel(reply, context_window=3000))
    async with connect(wordy) as rt:
        run = await said(rt, "Secret " * 500, "Wrong.")
        for turn in range(4):
            last = await said(rt, f"Filler {turn} " * 250, "Fine.")
        assert any([await logged(await rt.get(each.id), "context.summarized") for each in await rt.runs()])
        again = await rewound(run, 1, "Right.")
        assert await again.result() == "Right."
        [summary, *_] = await logged(again, "context.summarized")
        assert not summary.data["through"].startswith(run.id)
        await rewound(last, (await logged(last))[-1].seq)
        bye = await said(rt, "Bye", "Bye.")
        assert words((await bye.prompt()).messages) == shown[-1]
