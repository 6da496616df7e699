"""Runs each recording's case on a runtime that cannot reach the outside, and judges it.

That runtime has a database in memory, none of the application's settings, hooks or `deps`, and
`Services.recorded`, by which the engine never gets as far as a tool's code.
"""

import asyncio
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from perdure.agents.evaluating import EVALUATING
from perdure.agents.redaction import Redactor
from perdure.agents.router import Model
from perdure.agents.values import resolved
from perdure.fabric.evaluation.report import Case, Report
from perdure.fabric.evaluation.trial import Trial, start_of
from perdure.fabric.manual_clock import ManualClock
from perdure.fabric.recordings import messages, reading
from perdure.fabric.recordings.answers import RecordedAnswers
from perdure.fabric.recordings.format import PathLike, Recording
from perdure.fabric.recordings.values import Packer, unpacked
from perdure.fabric.runtime import Runtime
from perdure.fabric.storage.store import logger
from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.kernel.core.options import checked_name
from perdure.kernel.storage.codec import ObjectCodec

Recordings = Recording | PathLike | Iterable[Recording | PathLike]
Check = Callable[[Case], Any]

_NO_REPLY = {"model_unavailable", "rate_limited", "quota_exhausted", "model_auth", "model_error"}
"""With these codes the agent was never put to the test, even if the recorded run failed alike."""


def loaded(given: Recordings) -> list[Recording]:
    """The recordings that were given, each as itself, as a file, or as a folder of `.json` files."""
    is_one = isinstance(given, Recording | str | os.PathLike) or not isinstance(given, Iterable)
    items: Any = [given] if is_one else given
    found: list[Recording] = []
    for each in items:
        if isinstance(each, Recording):
            found.append(each)
        elif not isinstance(each, str | os.PathLike):
            raise InvalidInput(f"{each!r:.80} is no recording. Give `await record(run)`, a file or a folder.")
        elif not Path(each).is_dir():
            found.append(Recording.load(each))
        elif files := sorted(filter(_is_case, Path(each).rglob("*"))):
            found += map(Recording.load, files)
        else:
            raise InvalidInput(f"The folder {each} has no .json file. Make one with `perdure record`.")
    if not found:
        raise InvalidInput("There are no recordings, so nothing would be checked. Give at least one.")
    return found


def _is_case(path: Path) -> bool:
    # Editors and macOS leave hidden files beside the real ones.
    return path.suffix.lower() == ".json" and not path.name.startswith(".") and path.is_file()


@contextmanager
def evaluating() -> Iterator[None]:
    """Marks the code inside, and drops its warnings: nobody is to act on a request that it opens."""

    def is_wanted(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING or not EVALUATING.get()

    token = EVALUATING.set(True)
    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)
        EVALUATING.reset(token)


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    cases: list[tuple[Recording, str]]
    """Each recording, with the name of the agent that is to run it."""
    check: Check | None
    model: Model | None
    timeout: float
    concurrency: int
    codec: ObjectCodec
    redactor: Redactor
    open_runtime: Callable[[RecordedAnswers, ManualClock], AbstractAsyncContextManager[Runtime]]

    def __post_init__(self) -> None:
        # A slip in the last file is reported before the first has been paid for.
        for recording, agent in self.cases:
            try:
                self._try_reading(recording, agent)
            except (InvalidInput, ConfigError) as error:
                raise InvalidInput(f"The recording {recording.name} is wrong. {error}") from None

    def _try_reading(self, recording: Recording, agent: str) -> None:
        checked_name(recording.tenant, "The tenant")
        if len({checked_name(run.id, "A run's id") for run in recording.runs}) < len(recording.runs):
            raise InvalidInput("Two of its runs have the same id.")
        for field, data in _fields(recording):
            try:
                unpacked(data, self.codec)
            except Exception:  # each tag's reader has errors of its own
                raise InvalidInput(
                    f'{field} has a tag that cannot be read. Write it as in {{"$date": "2026-01-31"}}.'
                ) from None
        for run in recording.runs:
            list(messages.restored(run.earlier, self.codec))
        start_of(recording, agent, self.codec)

    async def run(self) -> Report:
        turns = asyncio.Semaphore(self.concurrency)

        async def in_turn(recording: Recording, agent: str) -> Case:
            async with turns:
                with evaluating():
                    return await self._play(recording, agent)

        tasks = [asyncio.create_task(in_turn(*each)) for each in self.cases]
        try:
            return Report([await self._judged(await task) for task in tasks])
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _play(self, recording: Recording, agent: str) -> Case:
        packer = Packer(self.codec, self.redactor.redact, math.inf)
        packer.keep(recording.document())
        answers = RecordedAnswers(recording, packer, self.codec, self.model)
        clock = ManualClock(recording.started_at)
        async with self.open_runtime(answers, clock) as connected:
            rt = connected.tenant(recording.tenant)
            failure = await Trial(rt, clock, recording).play(
                start_of(recording, agent, self.codec), self.timeout
            )
            root = await rt._store.run(recording.tenant, recording.id)
            after = await reading.of_tree(rt._store, root, packer, answers.equal_arguments)
            output = await (await rt.get(root.id)).result() if after.status == "completed" else None
        return Case(recording, after, output, packer.text(failure), tuple(sorted(answers.withheld)))

    async def _judged(self, case: Case) -> Case:
        failure = case.failure or _broken(case) or await self._objection(case)
        return replace(case, failure=failure)

    async def _objection(self, case: Case) -> str:
        if self.check is None:
            return f"It has other {', '.join(case.differences)}." if case.differences else ""
        try:
            verdict = await resolved(self.check(case))
        except AssertionError as error:
            return self.redactor.redact(error) or "An assert of check failed."
        except Exception as error:
            return f"check raised {type(error).__name__}: {self.redactor.redact(error)}".strip(": ")
        if verdict is None or verdict is True:
            return ""
        if isinstance(verdict, Iterable):  # a list of complaints would be true, and pass
            raise ConfigError(f"check returned {verdict!r:.200}. Return a bool, or use assert.")
        return "" if verdict else f"check returned {verdict!r}."


def _broken(case: Case) -> str:
    """A failure that no `check` excuses. One that looks for bad calls would pass a run that made none."""
    for run in case.after.runs:
        recorded = next((each for each in case.before.runs if each.id == run.id), None)
        if run.error and run.error.type in _NO_REPLY:
            return f"The model of {run.agent} gave no reply ({run.error.type}): {run.error.message}"
        if run is case.after and run.error and not (recorded and recorded.status == "failed"):
            return f"It failed ({run.error.type}), and the recorded run did not."
    return ""


def _fields(recording: Recording) -> Iterator[tuple[str, Any]]:
    """The parts of the file, each with its place."""
    for number, run in enumerate(recording.runs):
        lead = f"children.{number - 1}." if number else ""
        for name, data in run.model_dump(exclude={"children", "started_at"}).items():
            if name in ("calls", "earlier"):
                yield from ((f"{lead}{name}.{index}", each) for index, each in enumerate(data))
            else:
                yield lead + name, data
