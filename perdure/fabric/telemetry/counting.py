"""The counters of `/metrics` and OpenTelemetry, and what adds to them."""

from collections.abc import Sequence

from perdure.agents.searches import Search
from perdure.fabric.log.events import RUN_FAILED, DecodedEvent
from perdure.fabric.states import stored_code
from perdure.fabric.storage.store import Store
from perdure.fabric.storage.totals import Counted
from perdure.kernel.runtime.records import RunRecord, Status
from perdure.kernel.runtime.telemetry import Measure


def _counted(name: str, unit: str, meaning: str, label: str) -> Counted:
    return Counted(Measure(name, unit, meaning, ()), label)


ENDED = _counted("runs_ended", "{run}", "Runs that completed, failed or were cancelled", "status")
FAILED = _counted("run_failures", "{run}", "Runs that failed", "code")
UNDELIVERED = _counted("delivery_failures", "{attempt}", "Failed attempts to tell of news", "audience")
SEARCHES = _counted("searches", "{search}", "Searches of memories and knowledge", "source")
MISSES = _counted("search_misses", "{search}", "Searches that found nothing", "source")

SCORES = {
    "similarity": (
        _counted("search_best_similarity_sum", "1", "The cosine of a search's best match", "source"),
        _counted("search_best_similarity_count", "1", "", "source"),
    ),
    "keyword_score": (
        _counted(
            "search_best_keyword_score_sum", "1", "The keyword score of a search's best match", "source"
        ),
        _counted("search_best_keyword_score_count", "1", "", "source"),
    ),
}
"""For each score of a `Search`, its sum and its count. OpenTelemetry has histograms in their place."""


def count_ending(store: Store, run: RunRecord, status: Status, last: DecodedEvent) -> None:
    store.totals.count(ENDED, run.tenant, run.agent, status.value)
    if failed := RUN_FAILED.of(last):
        store.totals.count(FAILED, run.tenant, run.agent, stored_code(failed["code"]))


def count_searches(store: Store, run: RunRecord, searches: Sequence[Search]) -> None:
    for search in searches:
        source = search["source"]
        store.totals.count(SEARCHES, run.tenant, run.agent, source)
        if not search["found"]:
            store.totals.count(MISSES, run.tenant, run.agent, source)
        for score, value in search["best"].items():
            total, count = SCORES[score]
            store.totals.add(total, run.agent, source, value)
            store.totals.add(count, run.agent, source, 1)
