"""The outcome of an evaluation, for programs and for people."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from perdure.fabric.evaluation import comparing
from perdure.fabric.evaluation.comparing import Difference, Row
from perdure.fabric.recordings.format import RecordedCall, Recording

COLUMN = 60
"""The characters of one side that a line shows. Two sides fit a wide terminal, or a CI's log."""
MAX_LINES = 6
"""The lines that one value may take."""


@dataclass(frozen=True, repr=False)
class Case:
    """One recording, `before`, beside what today's code did with it, `after`."""

    before: Recording
    after: Recording
    output: Any
    """Today's output as its type, or None if the run did not complete."""
    failure: str = ""
    """Why the case fails, or "" if it passes."""
    withheld: tuple[str, ...] = ()
    """The hosted tools that the model was not offered."""

    @property
    def name(self) -> str:
        """The name of the recording."""
        return self.before.name

    @property
    def ok(self) -> bool:
        """Whether the case passes. If not, `failure` says why."""
        return not self.failure

    @cached_property
    def rows(self) -> list[Row]:
        """The comparison of `before` with `after`, row by row."""
        return list(comparing.rows(self.before, self.after))

    @cached_property
    def differences(self) -> list[str]:
        """Any of "tools", "arguments", "order", "approvals", "output" and "status"."""
        found = {each for row in self.rows for each in row.differences}
        found.update(comparing.of_ending(self.before, self.after))
        return [each.value for each in Difference if each in found]

    @property
    def calls(self) -> list[RecordedCall]:
        """Today's calls that were not refused, children's too."""
        return [call for run in self.after.runs for call in run.calls if not call.refused]

    def document(self) -> dict[str, Any]:
        """The case as JSON data: its verdict, its differences and both sides."""
        return {
            "name": self.name,
            "ok": self.ok,
            "failure": self.failure,
            "differences": self.differences,
            "withheld": list(self.withheld),
            "before": _side(self.before),
            "after": _side(self.after),
        }

    def __repr__(self) -> str:
        return f"<case {self.name}: {self.failure or 'ok'}>"

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        before = self.before
        after = self.after
        changed = ", ".join(self.differences)
        verdict = self.failure or (f"Passes, with other {changed}." if changed else "As recorded.")
        yield f"{'ok  ' if self.ok else 'FAIL'} {self.name}: {verdict} {_figures([self])}"
        if self.withheld:
            yield f"     Not offered, as a provider would run them for real: {', '.join(self.withheld)}."
        if self.ok and not changed:
            return
        yield from _beside(" ", "recorded", "today")
        for row in self.rows:
            lead = "" if row.agent == after.agent else f"{row.agent}: "
            old, new = (f"{lead}{call}" if call else "" for call in (row.before, row.after))
            mark = "+" if not old else "-" if not new else "~" if row.differences else " "
            yield from _beside(mark, old, new)
        yield from _beside(
            "~" if comparing.of_ending(before, after) else " ", _ending(before), _ending(after)
        )


@dataclass(frozen=True, repr=False)
class Report:
    """What `evaluate` gives. It is true only if it is `ok`, and `str` shows the cases side by side."""

    cases: Sequence[Case]

    @property
    def ok(self) -> bool:
        """Whether every case passes."""
        return all(case.ok for case in self.cases)

    def __bool__(self) -> bool:
        return self.ok

    def assert_ok(self) -> None:
        """Raise `AssertionError` with the whole report, unless it is `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(f"{self._summary()}\n" + "\n".join(str(c) for c in self.cases if not c.ok))

    def document(self) -> dict[str, Any]:
        """The report as JSON data."""
        return {"ok": self.ok, "cases": [case.document() for case in self.cases]}

    def _summary(self) -> str:
        passed = sum(case.ok for case in self.cases)
        return f"{passed:,} of {len(self.cases):,} cases passed. {_figures(self.cases)}"

    def __repr__(self) -> str:
        failed = ", ".join(case.name for case in self.cases if not case.ok)
        return f"<report: {'failed: ' + failed if failed else 'ok'}>"

    def __str__(self) -> str:
        return "\n".join([*map(str, self.cases), self._summary()])


def _side(recording: Recording) -> dict[str, Any]:
    shown = recording.model_dump(include={"status", "output", "error", "usage"})
    calls = [
        {"agent": run.agent, **call.model_dump(include={"kind", "name", "arguments", "refused", "approvals"})}
        for run in recording.runs
        for call in run.calls
    ]
    return {**shown, "steps": recording.total_steps, "calls": calls}


def _figures(cases: Sequence[Case]) -> str:
    """Steps, tokens and cost, as recorded and today."""
    sides = [[case.before for case in cases], [case.after for case in cases]]
    steps = [f"{sum(each.total_steps for each in side):,}" for side in sides]
    tokens = [
        f"{sum(each.usage.input_tokens + each.usage.output_tokens for each in side):,}" for side in sides
    ]
    costs = [_dollars([each.usage.cost for each in side]) for side in sides]
    return f"(steps {' -> '.join(steps)}, tokens {' -> '.join(tokens)}, cost {' -> '.join(costs)})"


def _dollars(costs: Sequence[float | None]) -> str:
    return "unknown" if None in costs else f"${sum(filter(None, costs)):,.4f}"


def _ending(run: Recording) -> str:
    if run.status == "completed":
        return f"output: {json.dumps(run.output, ensure_ascii=False)}"
    return f"{run.status} ({run.error.type}): {run.error.message}" if run.error else run.status


def _beside(mark: str, left: str, right: str) -> Iterator[str]:
    """Two texts in columns. Equal ones get a line, and long ones are shown from where they differ."""
    pairs = enumerate(zip(left, right, strict=False))
    shared = next((place for place, (one, other) in pairs if one != other), min(len(left), len(right)))
    skipped = shared - COLUMN if left != right and shared > COLUMN * 3 else 0
    lines = 1 if left == right else MAX_LINES
    columns = [_wrapped("..." * bool(skipped) + text[skipped:], lines) for text in (left, right)]
    for line in range(max(map(len, columns))):
        one, other = (column[line] if line < len(column) else "" for column in columns)
        yield f"   {mark if line == 0 else ' '} {one:<{COLUMN}} | {other}".rstrip()


def _wrapped(text: str, lines: int) -> list[str]:
    room = COLUMN * lines
    # What a model wrote must not steer the terminal on which pytest prints this.
    text = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text[: room + 1])
    text = text if len(text) <= room else text[: room - 3] + "..."
    return [text[start : start + COLUMN] for start in range(0, len(text), COLUMN)]
