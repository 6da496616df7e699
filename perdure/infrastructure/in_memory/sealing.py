"""Refusing the processes that lack the key, as the SQL backends' triggers do."""

from collections.abc import Iterable, Iterator

from perdure.infrastructure.sealing import mark_of, refusal
from perdure.kernel.runtime.commit import Commit
from perdure.kernel.runtime.records import WorkerRecord
from perdure.kernel.runtime.sealing import Keyring


class Guard:
    keyring: Keyring | None = None

    def check(self, contents: Iterable[bytes | str]) -> None:
        if self.keyring and any(mark_of(each) != self.keyring.mark for each in contents):
            raise refusal()

    def check_any(self, workers: Iterable[WorkerRecord]) -> None:
        """One of them must have the key."""
        if self.keyring and not any(self.keyring.key_id in worker.agents for worker in workers):
            raise refusal()


def contents(commit: Commit) -> Iterator[bytes | str]:
    yield from (new.first.data for new in commit.start)
    yield from (each.data for each in (*commit.events, *commit.open, *commit.deliver))
    yield from (each.outcome for each in commit.close)
    if commit.next and commit.next.reason:
        yield commit.next.reason
