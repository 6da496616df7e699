"""A role that is misspelt so that nobody could match it is refused where it is written."""

import pytest

import perdure
from perdure import Approval, Caller, InvalidInput, RunFailed
from perdure.kernel.core.identity import stored_caller
from perdure.serving import Gateway, Identity


@pytest.mark.parametrize(
    ("to", "words"),
    [
        ("role:", "names no role"),
        ("role: ", "names no role"),
        ("role: manager", "a space"),
        ("role:manager ", "a space"),
        ("role:role:manager", "too many"),
    ],
)
async def test_an_approval_or_a_question_for_a_malformed_role_is_refused(to, words):
    with pytest.raises(InvalidInput, match=words):
        Approval(to=to)

    @perdure.workflow
    async def asks(ctx: perdure.Context) -> str:
        return await ctx.ask("Well?", to=to)

    async with perdure.connect("memory://", agents=[asks]) as rt:
        with pytest.raises(RunFailed, match=words):
            await (await rt.start(asks)).result()


@pytest.mark.parametrize("role", ["role:manager", " manager", " "])
def test_a_caller_with_a_malformed_role_is_refused(role):
    with pytest.raises(InvalidInput, match=r'roles=\["manager"\]'):
        Caller("bob", roles=[role])


def test_a_role_may_have_spaces_and_colons_inside():
    assert Approval(to="role:eu:sales lead").to in Caller("bob", roles=["eu:sales lead"]).addresses


async def test_tokens_and_runs_that_were_stored_with_such_a_role_still_work():
    @perdure.workflow
    async def greets(ctx: perdure.Context) -> str:
        return "hello"

    bob = stored_caller({"id": "bob", "trust": "user", "roles": ["role:manager"]})
    async with perdure.connect("memory://", agents=[greets]) as rt:
        gateway = Gateway(rt)
        token, _ = await gateway.tokens.issue(Identity("default", bob))
        assert (await gateway.authenticate(token)).caller == bob
        assert await (await rt.start(greets, caller=bob)).result() == "hello"
