"""Commits in the shape that the function `perdure.commit` reads. What a commit lacks is left out."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from perdure.infrastructure import appends
from perdure.infrastructure.storage.links import links_of
from perdure.infrastructure.storage.rows import spend_values
from perdure.kernel.runtime.commit import Commit, NewRun, Outcome, Verdict
from perdure.kernel.storage.history import Entry

COMMIT = "SELECT * FROM perdure.commit($1::text::jsonb, $2, $3::text::jsonb)"


def dumps(value: Any) -> str:
    return to_json(value).decode()


class Payloads:
    def __init__(self) -> None:
        self.bytes = bytearray()

    def span(self, data: bytes) -> tuple[int, int]:
        self.bytes += data
        return len(self.bytes) - len(data), len(data)

    def events(self, entries: Sequence[Entry]) -> list[Any]:
        events = []
        for e in entries:
            events.append((e.seq, str(e.kind), e.at, e.spoken, len(self.bytes) + 1, len(e.data), len(e.link)))
            self.bytes += e.data + e.link
        return events


def arguments(commits: Sequence[Commit]) -> tuple[str, bytearray, str]:
    payloads, touches = Payloads(), appends.touches(commits)
    batch = [described(commit, payloads) for commit in commits]
    kinds = [appends.routine(commit, touches) for commit in commits]
    # Routine commits go first. Beside other kinds, a start or an ending could overtake one on its thread.
    all_routine = all(kinds)
    for c, kind in zip(batch, kinds, strict=True):
        if kind == "appends" or all_routine:
            c["routine"] = kind
    return dumps(batch), payloads.bytes, dumps(sorted(touches))


def verdict(row: Sequence[Any]) -> Verdict:
    return _verdict(*row)


@lru_cache(maxsize=256)
def _verdict(outcome: str, mail: int, woke: bool) -> Verdict:
    return Verdict(Outcome(outcome), mail, woke)


def described(commit: Commit, payloads: Payloads) -> dict[str, Any]:
    c: dict[str, Any] = {"id": commit.id, "tenant": commit.tenant, "run_id": commit.run_id, "at": commit.at}
    if commit.epoch is not None:
        c["epoch"] = commit.epoch
    if commit.mail is not None:
        c["mail"] = commit.mail
        if commit.overlooked:
            c["overlooked"] = commit.overlooked.prefix, commit.overlooked.but
    if commit.base is not None:
        c["base"] = commit.base
    if commit.fence:
        c["fence"] = commit.fence.epoch, commit.fence.seq
    if commit.unfinished:
        c["unfinished"] = True
    if commit.max_children:
        c["max_children"] = commit.max_children
    if commit.start:
        c["start"] = [_new_run(new, payloads) for new in commit.start]
    if commit.events:
        c["events"] = payloads.events(commit.events)
    if commit.spend:
        c["spend"] = spend_values(commit.spend)
        if commit.charge:
            c["charge"] = commit.charge
    if commit.consume:
        c["consume"] = commit.consume
    if commit.open:
        c["open"] = [
            {
                "id": r.id,
                "lineage": r.lineage,
                "kind": r.kind,
                "to": r.to,
                "at": r.opened_at,
                "data": payloads.span(r.data),
            }
            for r in commit.open
        ]
    if commit.close:
        c["close"] = [
            {"id": s.request_id, "outcome": payloads.span(s.outcome), "required": s.required}
            for s in commit.close
        ]
    if to := commit.next:
        c["next"] = {
            "status": to.status,
            "reason": to.reason,
            "at": to.wakeup.at,
            "on_start": to.wakeup.on_start,
        }
    if commit.deliver:
        c["deliver"] = [
            {"id": m.id, "run_id": m.run_id, "subject": m.subject, "data": payloads.span(m.data), "at": m.at}
            for m in commit.deliver
        ]
    return c


def _new_run(new: NewRun, payloads: Payloads) -> dict[str, Any]:
    links = links_of(new.attribution, new.lineage)
    return {
        "id": new.id,
        "lineage": new.lineage,
        "agent": new.agent,
        "thread": new.thread,
        "format": new.format,
        "priority": new.priority,
        "alone": new.alone,
        "events": payloads.events([new.first]),
        **({} if new.not_before is None else {"not_before": new.not_before}),
        **({"fresh": True} if new.fresh else {}),
        **({"caller": new.attribution.caller} if new.attribution else {}),
        **({"links": links} if links else {}),
    }
