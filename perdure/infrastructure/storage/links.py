"""An `Attribution` as the rows that tie a run to people other than its caller, and to budgets."""

from collections.abc import Sequence

from perdure.kernel.runtime.erasure import Attribution

PERSON = "person"
BUDGET = "budget"

Link = tuple[str, str]
"""One of those kinds, and the id of a caller or of a run."""


def links_of(attribution: Attribution | None, lineage: Sequence[str] = ()) -> list[Link]:
    """An ancestor's budget needs no link, because a tree is erased whole."""
    if attribution is None:
        return []
    people = [(PERSON, caller) for caller in attribution.others]
    return people + [(BUDGET, run_id) for run_id in attribution.budgets if run_id not in lineage]
