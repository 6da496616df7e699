"""`perdure record` and `perdure eval`."""

import pytest

APP = """
import os, perdure
from perdure.testing import ScriptedModel, call

@perdure.tool
def pay(to: str, cents: int) -> str:
    "Pay."
    with open("effects", "a") as file:
        print(to, file=file)
    return "Paid."

def limit(action):
    return perdure.Deny("Too much.") if action.arguments["cents"] > 900 else perdure.Allow()

def small(case):
    return all(each.arguments["cents"] < 600 for each in case.calls)

replies = [call("pay", to="ann@example.com", cents=int(os.environ.get("CENTS", 500))), "Done."]
payer = perdure.Agent("payer", model=ScriptedModel(replies), tools=[pay])
app = perdure.App(agents=[payer], policy=limit, redact=lambda text: text.replace("ann@example.com", "<ann>"))
"""


@pytest.mark.slow
async def test_a_recorded_run_checks_a_change_without_paying_again(shell):
    (shell.folder / "app.py").write_text(APP)
    await shell("run", "app.py", "Pay ann@example.com", "--id", "../claim 7")
    await shell("record", "../claim 7", "--app", "app.py", "--out", "cases")
    assert "example.com" not in (shell.folder / "cases/___claim_7.json").read_text()
    bare = await shell("record", "../claim 7")
    assert bare.json["input"] == "Pay ann@example.com" and "--app" in bare.err

    assert "1 of 1 cases passed" in (await shell("eval", "app.py", "cases")).out
    shell.env["CENTS"] = "700"
    assert 'pay(to="<ann>", cents=700)' in (await shell("eval", "app.py:payer", "cases", code=1)).out
    await shell("eval", "app.py", "cases", "--ignore", "arguments")
    await shell("eval", "app.py", "cases", "--check", "app.py:small", code=1)
    shell.env["CENTS"] = "1000"
    [case] = (await shell("eval", "app.py", "cases", "--json", code=1)).json["cases"]
    assert case["after"]["calls"][0]["refused"]
    assert shell.effects == ["ann@example.com"]
    await shell.refused(
        2,
        {
            "eval app.py gone.json": "cannot be read",
            "eval shop.py cases": "is of the agent payer",
            "eval app.py cases --check app.py:nothing": "is no function",
            "record a b --out one.json": "Give a folder",
            "record a --app shop.py": "has no App",
        },
    )
