"""What an approver leaves alone stays exactly as it was."""

from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, RootModel

from perdure import Context, InvalidInput, tool, workflow
from perdure.agents.arriving import from_json
from perdure.infrastructure.codec import JsonCodec

Cents = Annotated[int, AfterValidator(lambda dollars: dollars * 100)]
CODEC = JsonCodec(2**20)


class Line(BaseModel):
    amount: Cents
    memo: str
    currency: str = "USD"
    ledger: str = Field(default="main", exclude=True)


class Lines(RootModel[list[Line]]): ...


class Aliased(BaseModel):
    model_config = ConfigDict(serialize_by_alias=True)
    amount: Cents = Field(alias="amountDue")
    memo: str


RENT, FOOD, FUEL = (
    Line(amount=n, memo=memo, ledger=memo) for n, memo in enumerate(["rent", "food", "fuel"], 1)
)


def shown(line, **changes):
    return line.model_dump() | changes


def changed(line, **changes):
    return line.model_copy(update=changes)


def edited(kind, given, edit):
    def pay(what): ...

    pay.__annotations__ = {"what": kind}
    paying = tool(pay)
    fixed = paying.fix({"what": given}, CODEC)
    return paying.restore(paying.fix_edit(fixed, {"what": from_json(edit)}, CODEC))["what"]


@pytest.mark.parametrize("kind", ["memory"], indirect=True)
async def test_one_line_is_dropped_and_another_edited(connect):
    @tool(approval=True)
    async def pay(lines: list[Line]) -> list[Line]:
        return lines

    @workflow
    async def payroll(ctx: Context) -> list[Line]:
        return await ctx.call(pay, [RENT, FOOD, FUEL])

    async with connect(payroll) as rt:
        run = await rt.start(payroll)
        [request] = (await run.wait()).requests
        await rt.approve(request.id, arguments={"lines": [shown(RENT, memo="food") | {"currency": "EUR"}]})
        [request] = (await run.wait()).requests
        assert "cannot be told which item" in request.prompt
        await rt.approve(request.id, arguments={"lines": [shown(FOOD, memo="lunch"), shown(FUEL)]})
        assert await run.result() == [changed(FOOD, memo="lunch"), FUEL]
        # A refused edit may have had a secret in it.
        assert "EUR" not in repr([event.data async for event in run.events()])


NEW = {"amount": 9, "memo": "new", "currency": "USD"}


@pytest.mark.parametrize(
    ("annotation", "given", "edit", "expected"),
    [
        (list[Line], [RENT, FOOD], [shown(FOOD), shown(RENT, memo="x")], [FOOD, changed(RENT, memo="x")]),
        (list[Line], [RENT], [NEW, shown(RENT, memo="x")], [Line(**NEW), changed(RENT, memo="x")]),
        (list[Line], [RENT], [shown(RENT), shown(RENT)], [RENT, RENT]),
        (
            list[Line],
            [RENT, FOOD],
            [shown(RENT, amount=7), shown(FOOD, memo="x")],
            [changed(RENT, amount=700), changed(FOOD, memo="x")],
        ),
        (tuple[Line, ...], (RENT, FOOD), [shown(FOOD, memo="x")], (changed(FOOD, memo="x"),)),
        (Lines, Lines([RENT, FOOD]), [shown(FOOD, memo="x")], Lines([changed(FOOD, memo="x")])),
        (dict[int, Line], {1: RENT}, {"1": shown(RENT, memo="x")}, {1: changed(RENT, memo="x")}),
        (dict[str, Line], {"a": RENT}, {"b": shown(RENT)}, {"b": RENT}),
        (tuple[Cents, int], (5, 3), [3, 3], (300, 3)),
        (list[Cents], [5, 7], [700, 3], [700, 300]),
        (Annotated[list[int], AfterValidator(sorted)], [1, 5], [1, 0], [0, 1]),
        (
            Aliased,
            Aliased(amountDue=5, memo=""),
            {"amountDue": 500, "memo": "x"},
            Aliased(amountDue=5, memo="x"),
        ),
        (
            list[Annotated[Decimal, AfterValidator(lambda n: n * 2)]],
            ["0.05"],
            [0.1, 1],
            [Decimal("0.1"), 2],
        ),
    ],
)
def test_what_is_left_alone_stays(annotation, given, edit, expected):
    assert edited(annotation, given, edit) == expected


@pytest.mark.parametrize(
    ("annotation", "given", "edit"),
    [
        (list[Line], [RENT, FOOD], [shown(RENT, memo="food")]),
        (list[Line], [RENT, FOOD, FUEL], [shown(RENT), shown(FUEL), NEW]),
        (list[Line], [RENT, FOOD], [shown(FOOD, memo="x"), shown(RENT, memo="y")]),
        (list[Line], [RENT, changed(RENT, ledger="other")], [shown(RENT)]),
        (set[Cents], {5}, [500, 3]),
    ],
)
def test_an_edit_that_would_take_a_guess_is_refused(annotation, given, edit):
    with pytest.raises(InvalidInput, match="eny the call"):
        edited(annotation, given, edit)
