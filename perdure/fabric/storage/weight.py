"""How much one commit, and one transaction, may hold.

A database refuses a statement that has too many bytes or takes too many locks, and would refuse it again
each time that it was sent. So changes are weighed, and go in batches. One number limits both bytes and rows:
a row weighs its bytes and `ROW` more. A batch is closed once it has reached its limit, so a change that is
heavier than the limit still goes.
"""

from perdure.kernel.runtime.commit import Commit, NewRun

ROW = 4 * 2**10
"""This makes a commit full at about 1,000 small rows, which take a database some tens of milliseconds."""

NEW_RUN = 4 * ROW
"""A start may lock its thread, and PostgreSQL has room for only 6,400 such locks by default, in all."""

FULL_COMMIT = 4 * 2**20
FULL_TRANSACTION = 2 * FULL_COMMIT
"""A run with a large fan-out leaves room for the commits of others."""


def of_start(run: NewRun) -> int:
    tags = len(run.attribution.tags) if run.attribution else 0
    return NEW_RUN + ROW * tags + len(run.first.data)


def of_commit(commit: Commit) -> int:
    weight = ROW * len(commit.consume)
    for event in commit.events:
        weight += ROW + len(event.data)
    for run in commit.start:
        weight += of_start(run)
    for message in commit.deliver:
        weight += ROW + len(message.data)
    for request in commit.open:
        weight += ROW + len(request.data)
    for settlement in commit.close:
        weight += ROW + len(settlement.outcome)
    for slip in commit.shared:
        weight += ROW + len(slip.data)
    return weight
