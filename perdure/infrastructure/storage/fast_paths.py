"""Picks out the simple commits of a batch. Those are most, and the SQL backends apply them more cheaply."""

from collections import Counter
from collections.abc import Sequence

from perdure.kernel.runtime.commit import Commit, Wakeup


def touched_runs(commits: Sequence[Commit]) -> Counter[tuple[str, str]]:
    """How many times the batch touches each run, by tenant and id."""
    keys = [(commit.tenant, commit.run_id) for commit in commits]
    for commit in commits:
        if commit.charge or commit.deliver or commit.max_children:
            others = (*commit.charge, *(each.run_id for each in commit.deliver), *dict(commit.max_children))
            keys += [(commit.tenant, run_id) for run_id in others]
    return Counter(keys)


def fast_path_for(commit: Commit, touched: Counter[tuple[str, str]]) -> str | None:
    """The fast path that can apply this commit, or None.

    - `appends`: the commit only adds events, spending and shared slips to its run.
    - `ends`: it also ends the run, and has no failure code to store.
    - `starts`: it only starts its run, on a fresh thread.

    A run that the batch touches twice takes none, since the order of its commits matters.
    """
    other_changes = commit.open or commit.close or commit.consume or commit.deliver or commit.charge
    conditions = commit.unfinished or commit.max_children or commit.epoch is not None
    if other_changes or conditions or commit.base is not None or touched[commit.tenant, commit.run_id] > 1:
        return None
    if commit.notices:
        return None
    if commit.fence and commit.events and not commit.start:
        if commit.next:
            is_plain = commit.next.wakeup == Wakeup() and not commit.next.code
            return "ends" if commit.next.status.ended and is_plain else None
        return "appends" if commit.mail is None else None
    if len(commit.start) == 1 and not (commit.fence or commit.events or commit.spend or commit.next):
        new = commit.start[0]
        is_plain = new.fresh and new.not_before is None
        return "starts" if is_plain and new.id == commit.run_id else None
    return None
