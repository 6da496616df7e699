"""A batch of commits as the arguments of the SQL function `perdure.commit_batch`.

The batch is JSON, without the fields that a commit does not set. All payloads travel beside it in one byte
string, to which the JSON refers by offset and length, so they need no escaping.

Most commits only append events, or start or end a run. `fast_path_for` marks those, and the function applies
all of a kind together. It applies the others one by one, as `storage/rules.py` does.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from pydantic_core import to_json

from perdure.infrastructure.storage.fast_paths import fast_path_for, touched_runs
from perdure.infrastructure.storage.links import links_of, shared_name
from perdure.infrastructure.storage.rows import spend_values
from perdure.kernel.runtime.commit import Commit, NewRun, Outcome, Verdict
from perdure.kernel.storage.history import Entry

COMMIT = "SELECT * FROM perdure.commit_batch($1::text::jsonb, $2, $3::text::jsonb)"


def dumps(value: Any) -> str:
    return to_json(value).decode()


class Payloads:
    """The byte string that holds a batch's payloads, end to end."""

    def __init__(self) -> None:
        self.bytes = bytearray()
        self._shared: dict[bytes, tuple[int, int]] = {}

    def span(self, data: bytes) -> tuple[int, int]:
        """Add a payload, and return its offset and length."""
        self.bytes += data
        return len(self.bytes) - len(data), len(data)

    def shared_span(self, data: bytes) -> tuple[int, int]:
        """As `span`, for a payload that many commits of the batch may have."""
        if data not in self._shared:
            self._shared[data] = self.span(data)
        return self._shared[data]

    def events(self, entries: Sequence[Entry]) -> list[Any]:
        """Add each event's data and link, and return the events' other fields. SQL counts offsets from 1."""
        events = []
        for e in entries:
            events.append((e.seq, str(e.kind), e.at, e.spoken, len(self.bytes) + 1, len(e.data), len(e.link)))
            self.bytes += e.data + e.link
        return events


def arguments(commits: Sequence[Commit]) -> tuple[str, bytearray, str]:
    """The parameters of `COMMIT`: the batch, its payloads, and its runs in the order of locking."""
    payloads = Payloads()
    touched = touched_runs(commits)
    batch = [described(commit, payloads) for commit in commits]
    kinds = [fast_path_for(commit, touched) for commit in commits]
    # Fast paths are applied first. In a mixed batch, a start or an ending could then overtake an earlier
    # commit on its thread, so only appends take them there.
    all_fast = all(kinds)
    for fields, kind in zip(batch, kinds, strict=True):
        if kind == "appends" or all_fast:
            fields["routine"] = kind
    return dumps(batch), payloads.bytes, dumps(sorted(touched))


def verdict(row: Sequence[Any]) -> Verdict:
    return _verdict(*row)


@lru_cache(maxsize=256)  # nearly all verdicts are the same few, and looking one up is cheaper than making it
def _verdict(outcome: str, mail: int, woke: bool) -> Verdict:
    return Verdict(Outcome(outcome), mail, woke)


def described(commit: Commit, payloads: Payloads) -> dict[str, Any]:
    """One commit as JSON data. Its payloads are added to `payloads`."""
    fields: dict[str, Any] = {
        "id": commit.id,
        "tenant": commit.tenant,
        "run_id": commit.run_id,
        "at": commit.at,
    }
    if commit.epoch is not None:
        fields["epoch"] = commit.epoch
    if commit.mail is not None:
        fields["mail"] = commit.mail
        if commit.overlooked:
            fields["overlooked"] = commit.overlooked.prefix, commit.overlooked.but
    if commit.base is not None:
        fields["base"] = commit.base
    if commit.fence:
        fields["fence"] = commit.fence.epoch, commit.fence.seq
    if commit.unfinished:
        fields["unfinished"] = True
    if commit.max_children:
        fields["max_children"] = commit.max_children
    if commit.start:
        fields["start"] = [_new_run(new, payloads) for new in commit.start]
    if commit.events:
        fields["events"] = payloads.events(commit.events)
    if commit.spend:
        fields["spend"] = spend_values(commit.spend)
        if commit.charge:
            fields["charge"] = commit.charge
    if commit.consume:
        fields["consume"] = commit.consume
    if commit.open:
        fields["open"] = [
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
    if commit.notices:
        fields["notices"] = commit.notices
        fields.setdefault("open", [])  # which has `perdure.apply` call the function that stores them
    if commit.shared:
        fields["shared"] = [
            (shared_name(s), s.shelf, s.key, s.stamp, payloads.shared_span(s.data)) for s in commit.shared
        ]
    if commit.close:
        fields["close"] = [
            {"id": s.request_id, "outcome": payloads.span(s.outcome), "required": s.required}
            for s in commit.close
        ]
    if to := commit.next:
        fields["next"] = {
            "status": to.status,
            "reason": to.reason,
            "at": to.wakeup.at,
            "on_start": to.wakeup.on_start,
        }
        if to.passed_by:
            fields["next"]["passed_by"] = to.passed_by
        if to.code:
            fields["next"]["code"] = to.code
    if commit.deliver:
        fields["deliver"] = [
            {"id": m.id, "run_id": m.run_id, "subject": m.subject, "data": payloads.span(m.data), "at": m.at}
            for m in commit.deliver
        ]
    return fields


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
