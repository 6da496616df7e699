"""Forms made from a user's own types: what is typed is what the code gets."""

import math
from datetime import date
from decimal import Decimal

from playwright.async_api import expect
from pydantic import BaseModel, Field, field_validator

from perdure import Context, tool, workflow
from tests.console.harness import IN_BROWSER, button, console, using, visit

pytestmark = IN_BROWSER


class Payment(BaseModel):
    amount: Decimal
    day: date
    limit: float = math.inf
    tip: float | str = 0
    note: str | float = ""


class Customer(BaseModel):
    name: str
    postcode: str


async def test_an_edit_keeps_a_decimals_digits_and_names_the_field_that_changed(page):
    made = []

    @tool(approval=True)
    def repay(
        amount: Decimal, fee: Decimal | None, tax: Decimal, tip: float | str, customer: Customer
    ) -> None:
        made.append((str(amount), fee, str(tax), tip, customer.postcode))

    customer = {"name": "Bo", "postcode": "10115"}
    clerk = using("clerk", repay, amount="49.90", fee="1", tax="2", tip="none", customer=customer)
    async with console(page, clerk) as rt:
        run = await rt.start(clerk, "Go", id="r")
        await visit(page, "Inbox")
        await button(page, "Edit").click()
        await expect(page.get_by_label("Amount")).to_have_value("49.90")
        await page.get_by_label("Amount").fill("12345678901234567.10")
        await page.get_by_label("Fee").fill("")
        await page.get_by_label("Tax").fill("19.90")
        await page.get_by_label("Tip").fill("19.90")
        await page.get_by_label("Postcode").fill("99999")
        await button(page, "Save").click()
        await expect(page.locator(".was")).to_have_text(
            ["edited, was 49.90", "edited, was 1", "edited, was 2", "edited, was none", "edited, was 10115"]
        )
        await button(page, "Approve").click()
        await run.result()
        assert made == [("12345678901234567.10", None, "19.90", 19.9, "99999")]

        await page.evaluate("location.hash = '#/run?id=r'")
        await expect(page.locator(".timeline")).to_contain_text("postcode from 10115 to 99999")


class Parcel(BaseModel):
    code: str = Field(pattern=r"^P-\d+$")

    @field_validator("code")
    @classmethod
    def is_known(cls, code):
        if code == "P-0":
            raise ValueError("there is no such parcel")
        return code


async def test_a_signal_that_breaks_a_rule_of_its_type_is_corrected_in_its_form(page):
    @workflow
    async def order(ctx: Context) -> str:
        return (await ctx.receive("sent", Parcel)).code

    async with console(page, order) as rt:
        run = await rt.start(order, id="r")
        await page.evaluate("location.hash = '#/run?id=r'")
        await button(page, "Send sent").click()
        form = page.get_by_role("dialog")
        for code, problem in {"7": "Enter text that matches", "P-0": "there is no such parcel"}.items():
            await form.get_by_label("Code").fill(code)
            await button(form, "Send").click()
            await expect(form.get_by_role("alert")).to_contain_text(problem)
        await expect(page.locator("#toasts")).to_be_empty()
        await form.get_by_label("Code").fill("P-7")
        await button(form, "Send").click()
        await expect(page.locator("#toasts")).to_have_text("The run has received the signal.")
        assert await run.result() == "P-7"
        assert len(await rt.dead_letters()) == 1


async def test_a_typed_signal_has_a_form_that_refuses_a_day_that_does_not_exist(page):
    @workflow
    async def order(ctx: Context) -> str:
        payment = await ctx.receive("paid", Payment, timeout=3600)
        return f"{payment.amount} on {payment.day}, up to {payment.limit}, {[payment.tip, payment.note]}"

    async with console(page, order) as rt:
        run = await rt.start(order, id="r")
        await page.evaluate("location.hash = '#/run?id=r'")
        await expect(page.locator(".notice")).to_contain_text("It waits for the signal paid, until")
        await expect(page.locator(".notice")).not_to_contain_text("+00:00")
        await button(page, "Send paid").click()
        form = page.get_by_role("dialog")
        await form.get_by_label("Amount").fill("19.90")
        await form.get_by_label("Tip").fill("19.90")
        await form.get_by_label("Note").fill("0x10")
        await form.get_by_label("Day").fill("2030-02-30")
        await button(form, "Send").click()
        await expect(form.get_by_role("alert")).to_have_text("Enter a date, such as 2030-01-31.")
        await form.get_by_label("Day").fill("2030-02-28")
        await button(form, "Send").click()
        assert await run.result() == "19.90 on 2030-02-28, up to inf, [19.9, '0x10']"


async def test_a_long_number_typed_as_json_keeps_its_digits(page):
    @workflow
    async def split(ctx: Context) -> str:
        return str(await ctx.ask("Which shares?", dict[str, Decimal]))

    async with console(page, split) as rt:
        run = await rt.start(split, id="r")
        await visit(page, "Inbox")
        await page.get_by_role("textbox").last.fill('{"a": 0.123456789012345678}')
        await button(page, "Answer").click()
        assert await run.result() == "{'a': Decimal('0.123456789012345678')}"
