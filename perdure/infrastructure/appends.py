"""Which commits of a batch are routine. Those are most, and a backend can apply them together."""

from collections import Counter
from collections.abc import Sequence

from perdure.infrastructure.storage.links import links_of
from perdure.kernel.runtime.commit import Commit, Wakeup


def touches(commits: Sequence[Commit]) -> Counter[tuple[str, str]]:
    """How often the batch touches each run."""
    keys = [(commit.tenant, commit.run_id) for commit in commits]
    for commit in commits:
        if commit.charge or commit.deliver or commit.max_children:
            others = (*commit.charge, *(each.run_id for each in commit.deliver), *dict(commit.max_children))
            keys += [(commit.tenant, run_id) for run_id in others]
    return Counter(keys)


def routine(commit: Commit, touched: Counter[tuple[str, str]]) -> str | None:
    """It only `appends`, or appends and `ends` its run, or only `starts` its run on a fresh thread."""
    more = commit.open or commit.close or commit.consume or commit.deliver or commit.charge
    conditions = commit.unfinished or commit.max_children or commit.epoch is not None
    if more or conditions or commit.base is not None or touched[commit.tenant, commit.run_id] > 1:
        return None
    if commit.fence and commit.events and not commit.start:
        if commit.next:
            return "ends" if commit.next.status.ended and commit.next.wakeup == Wakeup() else None
        return "appends" if commit.mail is None else None
    if len(commit.start) == 1 and not (commit.fence or commit.events or commit.spend or commit.next):
        new = commit.start[0]
        is_plain = new.fresh and new.not_before is None and not links_of(new.attribution)
        return "starts" if is_plain and new.id == commit.run_id else None
    return None
