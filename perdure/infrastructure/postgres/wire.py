"""Commits in the shape that the function `perdure.commit` reads. What a commit lacks is left out."""

from collections.abc import Sequence
from typing import Any

from pydantic_core import to_json

from perdure.infrastructure import appends
from perdure.infrastructure.rows import spend_values
from perdure.kernel.runtime.commit import Commit, NewRun, Outcome, Verdict
from perdure.kernel.storage.history import Entry

COMMIT = "SELECT * FROM perdure.commit($1::text::jsonb, $2, $3, $4)"


def dumps(value: Any) -> str:
    return to_json(value).decode()


class Payloads:
    def __init__(self) -> None:
        self.bytes = bytearray()

    def span(self, data: bytes) -> tuple[int, int]:
        self.bytes += data
        return len(self.bytes) - len(data), len(data)

    def events(self, entries: Sequence[Entry]) -> list[Any]:
        return [(e.seq, e.kind, e.at, self.span(e.data), e.spoken, self.span(e.link)) for e in entries]


def arguments(commits: Sequence[Commit]) -> tuple[str, bytearray, list[str], list[str]]:
    payloads = Payloads()
    touches = appends.touches(commits)
    batch = [described(commit, payloads) for commit in commits]
    for commit, c in zip(commits, batch, strict=True):
        if appends.only_appends(commit, touches):
            c["appends"] = True
    touched = sorted(touches)
    return dumps(batch), payloads.bytes, [tenant for tenant, _ in touched], [run_id for _, run_id in touched]


def verdict(row: Sequence[Any]) -> Verdict:
    return Verdict(Outcome(row[0]), row[1], row[2])


def described(commit: Commit, payloads: Payloads) -> dict[str, Any]:
    c: dict[str, Any] = {"id": commit.id, "tenant": commit.tenant, "run_id": commit.run_id, "at": commit.at}
    for name, number in (("epoch", commit.epoch), ("mail", commit.mail), ("base", commit.base)):
        if number is not None:
            c[name] = number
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
    }
