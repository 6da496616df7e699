"""What a recording holds, who gets one, and its file."""

import json
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field, SecretStr

import perdure
from perdure import Caller, InvalidInput
from perdure.serving import Gateway
from perdure.testing import Recording, evaluate, record
from tests.evaluation.desk import DONE, FIND, REFUND, clerk, recorded, redact
from tests.serving.served import served


@pytest.mark.parametrize(
    "settings", [{}, {"encryption_key": "0123456789abcdef" * 4}], ids=["plain", "sealed"]
)
async def test_a_run_with_its_child_and_earlier_messages_becomes_a_redacted_case(connect, settings, tmp_path):
    replies = [FIND, "Found zoë@example.com.", perdure.testing.call("clerk", input="Refund 7"), "Done."]
    inner = clerk()
    desk = perdure.Agent(
        "desk", model=perdure.testing.ScriptedModel(replies), tools=[inner, inner.tools["find"]]
    )
    who = Caller("zoë@example.com")
    async with connect(desk, redact=redact, settings=settings) as rt:
        await rt.run(desk, "I am zoë@example.com", thread="zoë@example.com", caller=who)
        run = await rt.start(desk, "Refund it", thread="zoë@example.com", caller=who, metadata={"claim": 7})
        await run.result()
        await rt.run(desk, "Later", thread="other")
        recording = await record(run)
    DONE.clear()
    recording.save(tmp_path / "cases/one.json")
    assert "example.com" not in (tmp_path / "cases/one.json").read_text()
    assert Recording.load(tmp_path / "cases/one.json") == recording
    assert [each.role for each in recording.earlier] == ["user", "assistant", "tool", "assistant"]
    assert (recording.input, recording.output, recording.metadata) == ("Refund it", "Done.", {"claim": 7})
    [child] = recording.children
    assert child.calls[0].result == {"id": "7", "total": {"$decimal": "19.90"}, "email": "<email>"}
    # The script goes by the number of replies, so it passes only if the model is shown the earlier ones.
    (await evaluate(desk, tmp_path / "cases")).assert_ok()


async def test_secrets_and_hidden_fields_stay_out_and_odd_values_come_back(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", "sk-1234567890abcdef")

    class Account(BaseModel):
        pin: SecretStr
        note: str = Field(exclude=True)

    odd = {"at": datetime(2026, 1, 2, tzinfo=UTC), 1: (b"\0", Decimal("1.10"), "\ud800", {"$date": 1})}

    async def look() -> list:
        hidden = {"password": "hunter22", "card": 4242424242424242, "text": "key sk-1234567890abcdef"}
        return [odd, Account(pin="9876", note="mole"), hidden]

    @perdure.workflow
    async def flow(ctx, _) -> bool:
        return (await ctx.call(look))[0] == odd

    recording = await recorded(flow, redact=lambda text: text.replace("4242424242424242", "<card>"))
    recording.save(path := tmp_path / "odd.json")
    assert [
        word for word in ("9876", "mole", "hunter22", "42424242", "sk-123") if word in path.read_text()
    ] == []
    [case] = (await evaluate(flow, path)).cases
    assert case.ok and case.output is True


async def test_only_an_owner_gets_a_recording_and_only_of_an_ended_run():
    agent = clerk()
    async with (
        perdure.connect("memory://", agents=[agent], redact=redact) as rt,
        served(Gateway(rt, agents=[agent])) as site,
    ):
        alice, owner = await site.client("alice"), await site.client("root", "owner")
        await alice.call("runs.start", agent="clerk", input="Hi", id="r")
        run = await rt.get("@alice~r")
        await run.result()
        assert await owner.call("runs.record", id=run.id) == (await record(run)).document()
        assert (await alice.send("runs.record", id="r")).status_code == 403
        with pytest.raises(perdure.NotAllowed):
            await record(await rt.via("http", caller=Caller("alice")).get(run.id))
        with pytest.raises(perdure.Conflict, match="Only an ended run"):
            await record(await rt.start(agent, "Hi", delay=3600))
    DONE.clear()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_file_that_windows_saved_loads_the_same(tmp_path, encoding):
    recording = await recorded(clerk())
    recording.save(path := tmp_path / "case.json")
    path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert Recording.load(path) == recording


CASE = {"format": 1, "id": "r", "agent": "clerk", "input": "Hi", "status": "completed"}


def edited(**fields):
    return json.dumps(CASE | fields).encode()


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n", "is empty"),
        (b'{\n"input": "Zo\xeb"}', "not UTF-8, at line 2"),
        (b'{"format": 1,\n// mine\n}', "not JSON, at line 2"),
        (b'{"format": 1, "id": "a", "id": "b"}', "'id' twice"),
        (b'{"format": 1, "input": NaN}', "has NaN"),
        (b"[" * 100_000, "too deeply"),
        (b"[]", 'no object with a "format"'),
        (edited(format=2), "has the format 2"),
        (edited(calls=[{"name": "find", "reslt": 1}]), "calls.0.reslt"),
        (edited(calls=[{"name": "find", "result": {"$decimal": "1,5"}}]), "calls.0 has a tag"),
        (edited(earlier=[{"role": "tool"}]), "earlier.0"),
        (edited(budget={"step": 3}), "budget.step"),
        (edited(caller={"id": ""}), "caller's id"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
async def test_a_wrong_file_is_named_with_its_cause_before_any_case_runs(tmp_path, data, words):
    (tmp_path / "a.json").write_bytes(edited())
    (tmp_path / "b.json").write_bytes(data)
    model = perdure.testing.FunctionModel(lambda _: DONE.append("model") or "Hi")
    with pytest.raises(InvalidInput, match=r"b\.json") as raised:
        await evaluate(clerk(REFUND), tmp_path, model=model)
    assert words in str(raised.value)


async def test_no_cases_are_an_error_and_no_pass(tmp_path):
    for nothing in ([], tmp_path, tmp_path / "gone.json", None):
        with pytest.raises(InvalidInput):
            await evaluate(clerk(), nothing)
