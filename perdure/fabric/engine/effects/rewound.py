"""What becomes of a call in a rewind, or in any run beneath one (see `log/precedents.py`).

| The precedents have | The call |
|---|---|
| an equal call that is done | gets its result, and is not made |
| an equal call that may have happened | has that call settled, or repeats it under its key |
| any other call of the tool | needs an owner's approval |
| no call of the tool | is made |

Each precedent serves one call of the rewind, or a run that failed between two equal payments would never make
the second. The rewind's runs may be on several workers, so they claim precedents in the meter.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from perdure.fabric.engine.call_caps import REMEMBERED
from perdure.fabric.engine.effects.base import Action, BaseEffect
from perdure.fabric.engine.effects.decision import wait_for_decision
from perdure.fabric.engine.wait_queue import Wait
from perdure.fabric.log import events, requests
from perdure.fabric.log.changes import PendingEvent
from perdure.fabric.log.made_calls import Fate, MadeCall, actor_of
from perdure.fabric.log.precedents import Precedents
from perdure.fabric.storage.store import Data
from perdure.kernel.core.errors import RunNotFound, ToolFailed
from perdure.kernel.runtime.meter import Charge
from perdure.kernel.runtime.records import RequestKind
from perdure.kernel.tools.tool import Approval, Effect

CALLS_SHOWN = 5
"""How many precedents an approval shows. They only help to recognise the call."""

RECHECK = 1
"""The seconds between two looks at a child of the original that is still stopping."""

ASKED_AGAIN = (
    "An equal call had taken effect already, so this one was not run. Call again if a second is meant"
)


@dataclass(frozen=True, slots=True)
class Comparison:
    """At most one of `done`, `unfinished` and `prompt` is set."""

    done: MadeCall | None = None
    outcome: Data | None = None
    """The fields that hold the result of `done`."""
    is_again: bool = False
    """The caller has had that result before."""
    unfinished: MadeCall | None = None
    prompt: str = ""
    """What to ask a person."""

    def with_approval(self, approvals: list[Approval]) -> list[Approval]:
        """An owner who has to approve the call anyway is asked only once."""
        if not self.prompt:
            return approvals
        owners = next((each for each in approvals if each.to is None), Approval())
        return [replace(owners, prompt=f"{self.prompt} {owners.prompt}".strip()), *approvals]


async def precedents_of(call: BaseEffect, *, fresh: bool = False) -> Precedents:
    """Waits until no child of the original is left that could still make a call."""
    assert call.scope.precedents is not None
    precedents = await call.scope.precedents.get(fresh=fresh)
    while precedents.stopping:
        await call.wait(Wait(f"an earlier child, {precedents.stopping}, to stop", until=call.now() + RECHECK))
        precedents = await call.scope.precedents.get(fresh=True)
    return precedents


async def compare(
    call: BaseEffect, name: str, fingerprints: Sequence[str], effect: Effect, schema: Data | None = None
) -> Comparison:
    """Asked again, as after a crash, this finds the same precedent."""
    precedents = await precedents_of(call, fresh=effect is not Effect.READ)
    if not precedents.is_erased or effect is Effect.READ:
        equal = precedents.equal_calls(name, fingerprints, schema or {})
        with suppress(RunNotFound):  # it has been erased since it was read
            return await _compare(call, precedents, name, equal, effect)
    return Comparison(prompt="This is part of a rewind whose original, now erased, may have made this call.")


async def _compare(
    call: BaseEffect, precedents: Precedents, name: str, equal: list[MadeCall], effect: Effect
) -> Comparison:
    log = call.log

    def counts(made: MadeCall) -> bool:
        is_ruled_out = made.note is not None and made.note["id"] in log.progress.unconfirmed.settled
        # If a deploy changed `effect=`, the stricter one applies.
        only_reads = made.effect == Effect.READ and effect is Effect.READ
        return not only_reads and (made.fate is Fate.DONE or not is_ruled_out)

    equal = list(filter(counts, equal))
    actor = actor_of(log.progress.start, log.store.codec)
    ours = [each for each in equal if precedents.is_of_family(each) and each.actor == actor]
    done = [each for each in ours if each.fate is Fate.DONE]
    for made in done:
        if not precedents.is_used(made) and await _claim(call, precedents, made.source):
            return Comparison(made, await precedents.outcome(made))
    for made in ours:
        if _can_go_on(made, effect) and await _claim(call, precedents, events.place(made.run.id, made.seq)):
            return Comparison(unfinished=made)
    # A model is told that the result is an old one, and can call again. A workflow cannot tell.
    if done and call.progress.call_id and await _claim(call, precedents, f"again {done[-1].source}"):
        return Comparison(done[-1], await precedents.outcome(done[-1]), is_again=True)
    others = [each for each in precedents.calls_of(name) if precedents.is_of_family(each) and counts(each)]
    # The likeliest to be this call in other words come first: those that the rewind has not come to yet.
    others.sort(key=lambda each: precedents.is_used(each) or each.source in precedents.claims)
    shown = list(dict.fromkeys([*equal, *others]))
    return Comparison(prompt=_prompt(shown) if shown else "")


def _can_go_on(made: MadeCall, effect: Effect) -> bool:
    if made.fate is Fate.DONE or not made.run.status.ended:
        return False
    if effect is Effect.ONCE:
        return made.note is not None
    return effect is Effect.IDEMPOTENT and made.effect == Effect.IDEMPOTENT


async def _claim(call: BaseEffect, precedents: Precedents, precedent: str) -> bool:
    """Whether the precedent is this call's. The receipt fits only once, and so shows that it was already."""
    log = call.log
    receipt = log.derive_id("precedent\n", call.key, precedent)
    if precedent in precedents.claims:
        return precedents.claims[precedent] == receipt
    now = call.now()
    claim = "precedent\n" + log.store.codec.digest([log.progress.start["rewinds"][-1], precedent])
    charges = [Charge(key, 1, now + REMEMBERED, limit=1) for key in (receipt, claim)]
    excess = await log.store.meter.add(log.run.tenant, charges, now)
    is_ours = excess is None or excess.index == 0
    if is_ours:
        precedents.claims[precedent] = receipt
    return is_ours


def _prompt(calls: Sequence[MadeCall]) -> str:
    lines = [
        f"{each.shown} {'took' if each.fate is Fate.DONE else 'may have taken'} effect in run {each.run.id}"
        for each in calls[:CALLS_SHOWN]
    ]
    more = f", and there are {len(calls) - CALLS_SHOWN:,} more" if len(calls) > CALLS_SHOWN else ""
    earlier = "; ".join(lines) + more
    return f"This is part of a rewind. Before it, {earlier}. Approve only if this is to happen too."


async def approval(call: BaseEffect, name: str, arguments: Data, prompt: str) -> Action | PendingEvent | None:
    """For an effect that is no call of a tool: what it must do next, or None once it may go ahead."""
    log = call.log
    problem = ""
    if call.progress.request:
        decision = await wait_for_decision(call)
        if "arguments" in decision:
            problem = "This cannot be edited. "
            decision = {"outcome": decision["outcome"], "by": decision["by"], "invalid": problem.strip()}
        requests.close(log, call.progress, decision)
        if decision["outcome"] != "approved":
            why = f"Its approval was {decision['outcome']}. {decision.get('reason', '')}".strip()
            return log.encode(
                events.TOOL_FAILED({"key": call.key, "tool": name, "type": "Denied", "message": why})
            )
    if call.progress.approvals or not prompt:
        return None
    return Action(partial(_ask, call, name, arguments, problem + prompt))


async def _ask(call: BaseEffect, name: str, arguments: Data, prompt: str) -> None:
    log = call.log
    id = requests.next_id(log, call.progress)
    requests.open_request(
        log, call.key, id, RequestKind.APPROVAL, prompt=prompt, tool=name, arguments=arguments
    )


def raise_if_denied(event: events.DecodedEvent) -> None:
    if failed := events.TOOL_FAILED.of(event):
        raise ToolFailed(failed["tool"], failed["type"], failed["message"])
