"""An `Attribution` as the rows that tie a run to people other than its caller, and to budgets."""

from collections.abc import Sequence

from perdure.kernel.runtime.erasure import Attribution

PERSON = "person"
BUDGET = "budget"

Link = tuple[str, str]
"""`PERSON` and a caller's id, or `BUDGET` and a run's id."""


def links_of(attribution: Attribution | None, lineage: Sequence[str] = ()) -> list[Link]:
    """The links to store for a run. An ancestor's budget needs none, because a tree is erased whole."""
    if attribution is None:
        return []
    people = [(PERSON, caller) for caller in attribution.others]
    return people + [(BUDGET, run_id) for run_id in attribution.budgets if run_id not in lineage]
