"""A run with the runs beneath it: reading them, and drawing them."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from perdure.fabric.run import RunState
from perdure.fabric.runtime import Runtime
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.errors import RunNotFound
from perdure.kernel.messaging.events import Event
from perdure.kernel.messaging.events import EventKind as Kind
from perdure.kernel.runtime.records import Status
from perdure.serving.cli import views, wording
from perdure.serving.cli.terminal import Part, joined, styled

HEADER = ["RUN", "AGENT", "STATUS", "TOKENS", "COST", "NOTE"]

MAX_CHILDREN_SHOWN = 20
"""The most children of the root that are drawn: about a screenful. The number halves with each level."""
MIN_CHILDREN_SHOWN = 3
"""The halving stops here, so that even a deep level shows its most urgent runs."""
CONCURRENT_READS = 50
"""The children that are read at once: enough to hide round trips, without a task for each of thousands."""

_URGENCY = [Status.BLOCKED, Status.FAILED, Status.RUNNING, Status.WAITING, Status.QUEUED, Status.CANCELLED]


@dataclass
class Node:
    state: RunState
    detached: bool = False
    restarts: int = 0
    children: list["Node"] = field(default_factory=list)

    def document(self) -> dict[str, Any]:
        children = [child.document() for child in self.children]
        return {
            **plain(self.state),
            "detached": self.detached,
            "restarts": self.restarts,
            "children": children,
        }


def started(events: Iterable[Event]) -> dict[str, bool]:
    """The id of each run that these events start, and whether it is detached."""
    return {
        event.data["child"]: bool(event.data.get("detached"))
        for event in events
        if event.kind is Kind.CHILD_STARTED
    }


async def read(rt: Runtime, state: RunState, events: Sequence[Event]) -> Node:
    node = Node(state, restarts=sum(each.kind in (Kind.RUN_RESTARTED, Kind.RUN_RETRYING) for each in events))
    children = list(started(events).items())
    for first in range(0, len(children), CONCURRENT_READS):
        found = await asyncio.gather(
            *(_child(rt, *each) for each in children[first : first + CONCURRENT_READS])
        )
        node.children += filter(None, found)
    return node


async def _child(rt: Runtime, id: str, detached: bool) -> Node | None:
    try:
        run = await rt.get(id)
        state = await run.state()
    except RunNotFound:  # erased
        return None
    if detached:  # the root of another tree, which may lead back to this one
        return Node(state, detached=True)
    return await read(rt, state, [event async for event in run.events(follow=False)])


def rows(
    node: Node, *, full: bool, lead: str = "", indent: str = "", most: int = MAX_CHILDREN_SHOWN
) -> Iterator[list[Part]]:
    state = node.state
    notes = [
        node.detached and "detached",
        node.restarts and f"restarted {wording.count(node.restarts, 'time')}",
        state.reason if full else wording.brief(state.reason, wording.EXPLAINED),
    ]
    yield [
        joined(styled(lead, "dim"), state.id),
        state.agent,
        views.status(state),
        f"{state.usage.tokens:,}",
        wording.cost(state.usage.cost),
        "; ".join(note for note in notes if note),
    ]
    shown, rest = _split(node.children, len(node.children) if full else most)
    for child in shown:
        branch, stem = ("└─ ", "   ") if child is shown[-1] and not rest else ("├─ ", "│  ")
        yield from rows(
            child,
            full=full,
            lead=indent + branch,
            indent=indent + stem,
            most=max(most // 2, MIN_CHILDREN_SHOWN),
        )
    if rest:
        tally = Counter(child.state.status for child in rest).most_common()
        words = ", ".join(f"{number:,} {status}" for status, number in tally)
        yield [styled(f"{indent}└─ {len(rest):,} more", "dim"), "", "", "", "", f"{words}; --full lists them"]


def _split(children: Sequence[Node], most: int) -> tuple[list[Node], list[Node]]:
    """The children to draw, in their order, and the rest.

    Those in trouble are chosen first, then the newest.
    """

    def urgency(place: int) -> tuple[bool, int, int]:
        state = children[place].state
        return not state.paused, [*_URGENCY, state.status].index(state.status), -place

    places = sorted(range(len(children)), key=urgency)
    return [children[each] for each in sorted(places[:most])], [children[each] for each in places[most:]]
