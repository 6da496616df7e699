"""What a run may still spend, under its own budget and those of its ancestors."""

import math
from dataclasses import fields

from perdure.fabric.log.writer import RunLog
from perdure.fabric.storage.store import Data
from perdure.kernel.agent.bounds import DEFAULT_STEPS, Budget
from perdure.kernel.core.errors import Stopped
from perdure.kernel.runtime.records import Spend

NEARLY = 0.8
"""The share of a budget at which the model is told to wrap up."""

_FIELDS = [each.name for each in fields(Budget)]


class BudgetTracker:
    """The budgets that cover one run.

    A budget's spend is in the row of the run that has it, where each commit from beneath adds to it. So a
    check reads those rows, and sees what other workers have spent too.
    """

    def __init__(self, log: RunLog, default: Budget) -> None:
        """`default` is the agent's own budget, which the run's start can override field by field."""
        self._log = log
        start = log.progress.start
        given = {name: getattr(default, name) for name in _FIELDS}
        given.update((name, value) for name, value in start["budget"].items() if value is not None)
        self.limits: dict[str, Data] = dict(start.get("limits", {}))
        """Each budget that covers this run, by the run that has it. Each comes after those above it."""
        if own := {name: value for name, value in given.items() if value is not None}:
            self.limits[log.run.id] = own
        self._caps: dict[str, dict[str, float]] = {}
        for run_id, limit in self.limits.items():
            for name, cap in limit.items():
                self._caps.setdefault(name, {})[run_id] = cap
        self.steps = int(min(self._caps.pop("steps", {}).values(), default=DEFAULT_STEPS))
        self.priced = "cost" in self._caps
        self.counts = bool(self._caps)
        self.caps_on_children = tuple((id, int(cap)) for id, cap in self._caps.get("children", {}).items())
        self._counted = {run_id for caps in self._caps.values() for run_id in caps}
        self._unseen = self._counted - set(log.run.lineage)
        """Runs of other trees that may have been erased, which would lift their caps on children."""
        self.counts_seconds = "seconds" in self._caps
        if self.counts_seconds:
            log.count_seconds()

    async def check(self, *names: str) -> str | None:
        """Raise `Stopped` if one of these limits is spent. Returns the name of one that nearly is."""
        nearly = None
        log = self._log
        store = self._log.store
        if self.counts_seconds:
            await log.commit()  # which charges the seconds so far
        for run_id in sorted(self._counted):
            caps = {name: cap for name, cap in self.limits[run_id].items() if name in names}
            if caps or run_id in self._unseen:
                run = await store.runs.get(log.run.tenant, run_id)
                if run is None:
                    raise _erased(run_id)
                self._unseen.discard(run_id)
                for name, cap in caps.items():
                    spent = _amount(run.spend, name)
                    if spent >= cap:
                        raise exceeded(run_id, name, cap)
                    if spent >= cap * NEARLY:
                        nearly = name
        return nearly

    async def for_child(self, detached: bool) -> dict[str, Data]:
        """The limits that a child is given.

        Detached runs can start each other without end, so such a child gets only the caps that can be the
        first to stop it. Whatever is charged to a run is charged to those above it too. So a cap that has no
        less left than one above it never will have, and the child need neither check nor charge it.
        """
        if not detached or len(self.limits) < 2:
            return self.limits
        kept: dict[str, dict[str, float]] = {}
        least_left: dict[str, float] = {}
        # From the top down, so that spending between two reads can only keep a cap, and never drop one.
        for run_id, limit in self.limits.items():
            run = await self._log.store.runs.get(self._log.run.tenant, run_id)
            if run is None:  # erased, which stops the child if there was anything to count
                kept[run_id] = dict(limit)
                continue
            for name, cap in limit.items():
                spent = 0 if name == "steps" else _known_amount(run.spend, name)
                # A cap whose spend is unknown is kept, to stop the child at its first check.
                left = -math.inf if spent is None else cap - spent
                if name not in least_left or left < least_left[name]:
                    least_left[name] = left
                    kept.setdefault(run_id, {})[name] = cap
        return dict(kept)


def _known_amount(spend: Spend, name: str) -> float | None:
    amount: float | None = getattr(spend.usage if name in ("tokens", "cost") else spend, name)
    return amount


def _amount(spend: Spend, name: str) -> float:
    amount = _known_amount(spend, name)
    if amount is None:
        raise unpriced("A model of this tree")
    return float(amount)


def exceeded(run_id: str, name: str, cap: float) -> Stopped:
    return Stopped(
        f"Run {run_id} has spent its Budget({name}={cap:g}). Raise that if the work needs more.",
        "budget_exceeded",
    )


def _erased(run_id: str) -> Stopped:
    """The error for a failed run that was resumed after the run with its budget had been erased."""
    return Stopped(
        f"Run {run_id} has been erased, and with it what was left of its Budget. Start a new run.",
        "budget_exceeded",
    )


def unpriced(model: str) -> Stopped:
    return Stopped(
        f"{model} has no known price, so Budget(cost=) cannot be kept. "
        "Give the model price=Price(...), or use Budget(tokens=).",
        "unpriced",
    )
