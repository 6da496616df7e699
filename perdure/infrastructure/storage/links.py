"""An `Attribution` as the rows that tie a run to people other than its caller, to budgets and to tags."""

from collections.abc import Sequence

from perdure.kernel.runtime.erasure import Attribution

PERSON = "person"
BUDGET = "budget"
TAG = "tag"

Link = tuple[str, str]
"""`PERSON` and a caller's id, `BUDGET` and a run's id, or `TAG` and a tag."""


def links_of(attribution: Attribution | None, lineage: Sequence[str] = ()) -> list[Link]:
    """The links to store for a run. An ancestor's budget needs none, because a tree is erased whole."""
    if attribution is None:
        return []
    people = [(PERSON, caller) for caller in attribution.others]
    budgets = [(BUDGET, run_id) for run_id in attribution.budgets if run_id not in lineage]
    return people + budgets + [(TAG, tag) for tag in attribution.tags]
