"""The rows that tie a run to people other than its caller, to budgets, to tags and to shared slips."""

from collections.abc import Sequence

from perdure.kernel.runtime.erasure import Attribution
from perdure.kernel.runtime.register import Slip

PERSON = "person"
BUDGET = "budget"
TAG = "tag"
SHARED = "shared"

Link = tuple[str, str]
"""`PERSON` and a caller's id, `BUDGET` and a run's id, `TAG` and a tag, or `SHARED` and a `shared_name`."""


def links_of(attribution: Attribution | None, lineage: Sequence[str] = ()) -> list[Link]:
    """The links to store for a run. An ancestor's budget needs none, because a tree is erased whole."""
    if attribution is None:
        return []
    people = [(PERSON, caller) for caller in attribution.others]
    budgets = [(BUDGET, run_id) for run_id in attribution.budgets if run_id not in lineage]
    return people + budgets + [(TAG, tag) for tag in attribution.tags]


def shared_name(slip: Slip) -> str:
    return f"{slip.shelf}\n{slip.key}"


def shared_place(name: str) -> tuple[str, str]:
    """The shelf and key in a `shared_name`."""
    shelf, key = name.split("\n")
    return shelf, key
