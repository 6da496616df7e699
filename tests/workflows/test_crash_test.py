import asyncio
import itertools
import random
import time

import pytest

from perdure import (
    Agent,
    Approval,
    ConfigError,
    Context,
    NotExecuted,
    ToolContext,
    ToolFailed,
    tool,
    workflow,
)
from perdure.testing import ScriptedModel, call, crash_test


def payer(**rules):
    @tool(**rules)
    def pay(ctx: ToolContext[list], cents: int) -> str:
        ctx.deps.append(cents)
        return f"paid {cents}"

    return Agent("payer", model=ScriptedModel([call("pay", cents=5), "Paid."]), tools=[pay])


def paid_once(outcome):
    assert (outcome.output, outcome.deps) == ("Paid.", [5])


@pytest.mark.slow
def test_the_worker_dies_on_both_sides_of_each_call_and_commit(own_log):
    checked = []
    points = crash_test(payer(), "Pay.", setup=list, check=checked.append)
    places = [
        "tool pay #1",
        "payer's model call #2",
        "committing tool.started #1",
        "committing run.completed #1",
    ]
    assert {f"{side} {place}" for side in ("before", "after") for place in places} <= set(points)
    assert len(checked) >= len(points) + 2
    assert all((each.output, each.deps) == ("Paid.", [5]) for each in checked)
    assert own_log.records == []


@pytest.mark.parametrize("effect", ["idempotent", "read"])
def test_a_wrongly_declared_tool_is_caught_and_the_point_is_named(effect):
    with pytest.raises(AssertionError, match=r"killed after tool pay #1\. A call of pay ran again"):
        crash_test(payer(effect=effect), "Pay.", setup=list, check=paid_once)


async def test_a_tool_that_uses_its_key_passes_in_an_async_test():
    @tool(effect="idempotent")
    async def pay(ctx: ToolContext[dict]) -> None:
        ctx.deps[ctx.idempotency_key] = 5

    agent = Agent("payer", model=ScriptedModel([call("pay"), "Paid."]), tools=[pay])
    assert "after tool pay #1" in await crash_test(
        agent, "Pay.", setup=dict, check=lambda o: len(o.deps) == 1
    )


def test_a_reconcile_or_a_person_that_guesses_is_caught():
    def guess(ctx, cents):
        raise NotExecuted

    with pytest.raises(AssertionError, match="killed after tool pay #1"):
        crash_test(payer(reconcile=guess), "Pay.", setup=list, check=paid_once)
    with pytest.raises(AssertionError, match=r"(?s)tool\.started #1.*call of pay that never ran"):
        crash_test(payer(), "Pay.", setup=list, check=paid_once, resolve=("done", "paid"))


def test_a_workflow_goes_through_children_people_signals_and_timers():
    child = payer(approval=True)

    @tool
    def note(ctx: ToolContext[list], number: int) -> int:
        time.sleep(0.002 * number)  # so that one thread is in flight when the other's worker dies
        ctx.deps.append(number)
        if number == 3:
            raise ValueError("refused")
        return number

    @workflow
    async def order(ctx: Context) -> list:
        size = await ctx.ask("How many?", int)
        noted = await asyncio.gather(ctx.call(note, 1), ctx.call(note, size))
        with pytest.raises(ToolFailed, match="refused"):
            await ctx.call(note, 3)
        await ctx.sleep(30 * 86_400)
        return [*noted, await ctx.receive("go"), await ctx.call(child, "Pay.")]

    def check(outcome):
        assert (outcome.output, sorted(outcome.deps)) == ([1, 2, "now", "Paid."], [1, 2, 3, 5])

    with pytest.warns(UserWarning, match="note failed: ValueError: refused"):
        points = crash_test(order, agents=[child], setup=list, check=check, answer=2, signals={"go": "now"})
    assert {"after tool note #3", "after tool pay #1", "after committing run.completed #2"} <= set(points)


@pytest.mark.parametrize("decision", [False, None])
def test_an_approval_can_be_denied_or_left_to_expire(decision):
    agent = payer(approval=Approval(timeout=3600))
    assert crash_test(agent, "Pay.", setup=list, approve=lambda _: decision, check=lambda o: o.deps == [])


def test_a_body_that_does_not_replay_is_caught():
    numbers = itertools.count()

    @tool(effect="read")
    async def echo(number: int) -> int:
        return number

    @workflow
    async def unsteady(ctx: Context) -> None:
        await ctx.call(echo, next(numbers))
        await ctx.sleep(1)

    with pytest.raises(AssertionError, match=r"(?s)is killed.*unsteady is blocked: diverged"):
        crash_test(unsteady, check=lambda _: None)


def test_state_that_is_not_reset_is_not_blamed_on_a_crash():
    shared = []
    with pytest.raises(AssertionError, match="Reset the outside state in setup="):
        crash_test(payer(), "Pay.", setup=lambda: shared, check=paid_once)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_setup_that_yields_cleans_up_after_a_failure_too(is_async):
    steps = []

    def setup():
        steps.append("made")
        yield []
        steps.append("cleaned")

    async def async_setup():
        for value in setup():
            yield value

    with pytest.raises(AssertionError, match=r"(?s)no crash at all.*check returned False"):
        crash_test(payer(), "Pay.", setup=async_setup if is_async else setup, check=lambda _: False)
    assert steps == ["made", "cleaned"]


def test_a_run_that_cannot_complete_says_what_it_lacks():
    @tool
    async def flaky() -> None:
        raise ConnectionResetError

    @workflow
    async def needy(ctx: Context) -> None:
        await ctx.ask("Well?")
        await ctx.call(flaky)

    for given, problem in [
        ({}, "answer="),
        ({"answer": "Yes."}, "resolve="),
        ({"answer": "Yes.", "resolve": "failed"}, "status is failed, not completed"),
    ]:
        with pytest.raises(AssertionError, match=problem):
            crash_test(needy, check=lambda _: None, **given)
    with pytest.warns(UserWarning, match="flaky failed"):
        assert crash_test(
            needy, check=lambda o: o.output is None, answer="Yes.", resolve="failed", status="failed"
        )
    with pytest.raises(ConfigError, match="Give functions"):
        crash_test(needy, check=lambda _: None, setup=[])


async def test_a_forgotten_await_skips_nothing():
    with pytest.raises(AssertionError, match="pay ran again") as caught:
        crash_test(payer(effect="read"), "Pay.", setup=list, check=paid_once)
    assert [each.path.name for each in caught.traceback.filter(caught)] == ["test_crash_test.py"]


@pytest.mark.parametrize(
    ("wrong", "problem"),
    [(call("pya", cents=5), "UnknownTool"), (call("pay", cents="x"), "InvalidArguments")],
)
def test_a_script_that_miscalls_a_tool_fails(wrong, problem):
    agent = Agent("payer", model=ScriptedModel([wrong, "Paid."]), tools=payer().tools.values())
    with pytest.raises(AssertionError, match=problem):
        crash_test(agent, "Pay.", setup=list, check=lambda _: True)


def test_a_report_lists_the_calls_that_failed():
    with pytest.raises(AssertionError, match="pay failed: AttributeError"):
        crash_test(payer(), "Pay.", check=paid_once)


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"approve": "deny"}, "False to deny"),
        ({"approve": lambda _: "deny"}, "False to deny"),
        ({"check": lambda _: (False, "twice")}, "Return a bool"),
        ({"aprove": False}, "no option aprove.*approve"),
        ({"deps": []}, "Give setup="),
        ({"status": "blocked"}, "must end"),
    ],
)
def test_an_option_that_would_mislead_is_refused(given, problem):
    with pytest.raises(ConfigError, match=problem):
        crash_test(payer(approval=True), "Pay.", **{"setup": list, "check": paid_once, **given})


def test_a_call_that_later_trials_never_reach_fails():
    trials, pay = [], payer().tools["pay"]

    @workflow
    async def cached(ctx: Context) -> None:
        if len(trials) <= 2:
            await ctx.call(pay, 5)

    with pytest.raises(AssertionError, match="never killed after tool pay #1"):
        crash_test(cached, setup=lambda: trials.append(1) or [], check=lambda _: True)


def test_a_mistyped_signal_and_a_random_body_get_advice_that_fits():
    pay = payer().tools["pay"]

    @workflow(strict=False)
    async def gamble(ctx: Context) -> None:
        await ctx.receive("go", int)
        await ctx.call(pay, random.randrange(10**12))

    with pytest.raises(AssertionError, match=r"(?s)Correct the type in signals=.*signal was skipped"):
        crash_test(gamble, setup=list, check=lambda _: True, signals={"go": "x"})
    with pytest.raises(AssertionError, match=r"ctx\.random\(\)") as caught:
        crash_test(gamble, setup=list, check=lambda _: True, signals={"go": 1})
    assert "patched" not in str(caught.value)
