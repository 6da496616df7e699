"""A scripted model gives a typed answer in whichever form the test has it."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

import perdure
from perdure.testing import ScriptedModel


@dataclass
class Receipt:
    day: date
    price: Decimal


FIELDS = {"day": date(2030, 1, 2), "price": Decimal("19.90")}


@pytest.mark.parametrize("reply", [Receipt(**FIELDS), FIELDS], ids=["dataclass", "dict"])
async def test_a_typed_reply_comes_back_as_it_was_scripted(reply):
    clerk = perdure.Agent("clerk", model=ScriptedModel([reply]), output=Receipt)
    async with perdure.connect("memory://", agents=[clerk]) as rt:
        assert await rt.run(clerk, "My receipt, please.") == Receipt(**FIELDS)
