"""Which commits of a batch only add to a log. Those are most, and a backend can apply them together."""

from collections import Counter
from collections.abc import Sequence

from perdure.kernel.runtime.commit import Commit


def touches(commits: Sequence[Commit]) -> Counter[tuple[str, str]]:
    """How often the batch touches each run."""
    keys = [(commit.tenant, commit.run_id) for commit in commits]
    for commit in commits:
        if commit.charge or commit.deliver or commit.max_children:
            others = (*commit.charge, *(each.run_id for each in commit.deliver), *dict(commit.max_children))
            keys += [(commit.tenant, run_id) for run_id in others]
    return Counter(keys)


def only_appends(commit: Commit, touched: Counter[tuple[str, str]]) -> bool:
    """It adds events and spend under a fence, to a run that nothing else in the batch touches."""
    more = commit.next or commit.start or commit.open or commit.close or commit.consume or commit.deliver
    conditions = commit.unfinished or commit.max_children or commit.charge
    plain = commit.epoch is None and commit.mail is None and commit.base is None and not (more or conditions)
    return bool(plain and commit.fence and commit.events) and touched[commit.tenant, commit.run_id] == 1
