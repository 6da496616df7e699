"""Refusing the processes that lack the key, as the SQL backends' triggers do."""

from collections.abc import Iterable, Iterator

from perdure.infrastructure.storage.sealing import mark_of, refusal
from perdure.kernel.runtime.commit import Commit
from perdure.kernel.runtime.records import WorkerRecord
from perdure.kernel.runtime.sealing import Keyring


class InMemorySealing:
    def __init__(self) -> None:
        self._keyring: Keyring | None = None
        self._holds_unsealed = False

    async def keyring(self) -> Keyring | None:
        return self._keyring

    async def seal(self, keyring: Keyring, replacing: Keyring | None) -> bool:
        if self._keyring == replacing:
            self._keyring = keyring
        return self._keyring == keyring

    async def holds_unsealed(self, mark: str) -> bool:
        return self._holds_unsealed

    def admit(self, contents: Iterable[bytes | str]) -> None:
        """Raise `KeyRequired` if there is a key and a value is not sealed with it.

        Call this before each write.
        """
        if self._keyring is None:
            self._holds_unsealed = True
            return
        for each in contents:
            if mark_of(each) != self._keyring.mark:
                raise refusal()

    def admit_worker(self, id: str, records: Iterable[WorkerRecord]) -> None:
        """Raise `KeyRequired` if there is a key and the worker's record does not list its id."""
        keyring = self._keyring
        if keyring and not any(each.id == id and keyring.key_id in each.agents for each in list(records)):
            raise refusal()


def contents(commits: Iterable[Commit]) -> Iterator[bytes | str]:
    """Every value in the commits that must be sealed."""
    for commit in commits:
        for new in commit.start:
            yield new.first.data
        for entry in commit.events:
            yield entry.data
        for message in commit.deliver:
            yield message.data
        for request in commit.open:
            yield request.data
        for settlement in commit.close:
            yield settlement.outcome
        for slip in commit.shared:
            yield slip.data
        if commit.next and commit.next.reason:
            yield commit.next.reason
