"""`Cron`: an agent schedules later work for its own thread."""

from datetime import datetime, timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import Field

from perdure.agents.tool import tool
from perdure.kernel.agent.extensions import Augment
from perdure.kernel.agent.planning import Plan, Planner
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.core.options import MAX_SECONDS, Duration, checked_name, seconds, whole
from perdure.kernel.tools.tool import ToolContext

Name = Annotated[str, Field(min_length=1, max_length=64)]
Prompt = Annotated[str, Field(min_length=1, max_length=8000)]


def _zone(tz: str) -> ZoneInfo:
    try:
        return ZoneInfo(tz)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidInput(f"tz is {tz!r}. Give a time zone, such as 'Europe/Paris' or 'UTC'.") from None


def _preface(name: str) -> str:
    return f"Your schedule {name!r} is due. You left yourself this note:\n"


def _shown(plan: Plan) -> dict[str, Any]:
    return {
        "name": plan.name,
        "prompt": plan.input.removeprefix(_preface(plan.name)),
        "cron": plan.cron,
        "tz": plan.tz,
        "next_at": plan.next_at and plan.next_at.astimezone(_zone(plan.tz)).isoformat(timespec="seconds"),
    }


class Cron(Augment):
    """A thread may have `limit` schedules, none of which runs more often or sooner than `min_interval`."""

    def __init__(self, *, limit: int = 20, min_interval: Duration = 300) -> None:
        self._limit = whole(limit, "Cron(limit=)", 1, 1000, ConfigError)
        self._interval = seconds(min_interval, "Cron(min_interval=)", ConfigError)
        self.tools = [
            tool(effect="idempotent")(self.schedule_add),
            tool(effect="read")(self.schedule_list),
            tool(effect="idempotent")(self.schedule_remove),
        ]

    async def schedule_add(
        self,
        ctx: ToolContext[Any],
        name: Name,
        prompt: Prompt,
        cron: Annotated[str, Field(max_length=400)] | None = None,
        at: datetime | None = None,
        in_seconds: Annotated[float, Field(ge=0, le=MAX_SECONDS)] | None = None,
        tz: str = "UTC",
    ) -> dict[str, Any]:
        """Have a prompt sent to you later in this conversation. Give one of cron, at and in_seconds.

        Args:
            name: A short name. Using one again replaces that schedule.
            prompt: What you are to do then.
            cron: For recurring work: minute, hour, day, month and weekday, such as "30 9 * * MON-FRI".
            at: For one run, at this date and time. schedule_list tells the time now.
            in_seconds: For one run, after this long.
            tz: The time zone of cron and at, such as "Europe/Paris".
        """
        if [cron or None, at, in_seconds].count(None) != 2:
            raise InvalidInput("Give exactly one of cron, at and in_seconds.")
        planner = await ctx.host.store(Planner)
        zone = _zone(tz)
        if in_seconds is not None:
            at = planner.now() + timedelta(seconds=in_seconds)
        elif at:
            at = at if at.tzinfo else at.replace(tzinfo=zone)
            if (at - planner.now()).total_seconds() > MAX_SECONDS:
                raise InvalidInput("at is over 100 years away. Check its year.")
        plan = Plan(checked_name(name, "The name"), _preface(name) + prompt, at, cron or None, tz)
        added = await planner.add(ctx, ctx.idempotency_key, plan, limit=self._limit, interval=self._interval)
        return _shown(added)

    async def schedule_list(self, ctx: ToolContext[Any]) -> dict[str, Any]:
        """The time now, and the schedules of this conversation."""
        planner = await ctx.host.store(Planner)
        plans = [_shown(plan) for plan in await planner.plans(ctx)]
        return {"now": planner.now().isoformat(timespec="seconds"), "schedules": plans}

    async def schedule_remove(self, ctx: ToolContext[Any], name: Name) -> str:
        """Remove a schedule of this conversation."""
        removed = await (await ctx.host.store(Planner)).remove(ctx, checked_name(name, "The name"))
        gone = removed or ctx.attempt > 1  # an earlier attempt may have removed it
        return "Removed." if gone else f"This conversation has no schedule named {name!r}."
