"""The news that a commit brings: a request is opened, a root fails, a run blocks.

Every writer makes these, whether or not it has `on_trouble` or a webhook itself, as it cannot know who has.
"""

from collections.abc import Sequence
from enum import StrEnum

from perdure.kernel.runtime.commit import Transition
from perdure.kernel.runtime.outbox import Notice
from perdure.kernel.runtime.records import RequestRecord, RunRecord, Status


class Audience(StrEnum):
    """Each has a notice of its own, so that one which is down makes the other hear nothing twice."""

    ON_TROUBLE = "on_trouble"
    WEBHOOK = "webhook"


class News(StrEnum):
    REQUEST = "request.opened"
    FAILED = "run.failed"
    BLOCKED = "run.blocked"


def notices_for(
    run: RunRecord, seq: int, at: float, to: Transition | None, opened: Sequence[RequestRecord] = ()
) -> tuple[Notice, ...]:
    """`seq` is the run's last event once the commit has applied."""

    def notice(id: str, audience: Audience, news: News, code: str = "") -> Notice:
        return Notice(run.tenant, run.id, id, audience.value, run.agent, news.value, code, seq, at, at)

    notices = [notice(each.id, Audience.WEBHOOK, News.REQUEST) for each in opened]
    if to and (to.status is Status.BLOCKED or (to.status is Status.FAILED and len(run.lineage) == 1)):
        news = News.BLOCKED if to.status is Status.BLOCKED else News.FAILED
        # Each worker that starts may wake a blocked run. Unless its log has moved, the id is the same.
        notices += [notice(f"{news}/{seq}", audience, news, to.code) for audience in Audience]
    return tuple(notices)
