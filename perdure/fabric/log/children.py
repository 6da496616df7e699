"""What a run's log says of its attached children."""

from collections.abc import Container, Sequence

from perdure.fabric.log.events import ChildStarted, LeftBehind


class Children:
    def __init__(self) -> None:
        self.running: set[str] = set()
        """Those that the run must cancel if it ends now."""
        self.unheard: dict[str, str] = {}
        """Those, running or stopped, that have not said what they did. Each has the name it was called by."""
        self.fingerprints: dict[str, list[str]] = {}
        """Those of the call that started each child, until that child completes."""
        self.given_up: set[str] = set()
        """Those that the body stopped waiting for, and that an equal call may yet take up."""
        self.failed: dict[str, str] = {}
        """The keys of the calls that ended in a child's failure, by child, until a call takes it up."""
        self.stale_until: dict[str, float] = {}
        """A failure of this child up to that time belongs to a try of this run that is over."""
        self.stopped_by_ending: set[str] = set()
        """Those that were running when this run ended, at any time. It has been resumed since."""
        self.left_behind: dict[str, LeftBehind] = {}
        """In a rewind: the original's children of which the kept effects have a handle, and no outcome."""
        self._unfinished: dict[str, str] = {}
        """By fingerprint, the children that failed or were given up."""

    def may_be_running(self, child: str, tool: str) -> None:
        self.running.add(child)
        self.failed.pop(child, None)
        self.stale_until.pop(child, None)
        self.unheard[child] = tool

    def started(self, data: ChildStarted) -> None:
        replaced = data.get("replaces", data["child"])
        self.running.discard(replaced)
        self.unheard.pop(replaced, None)
        self.failed.pop(replaced, None)
        self.take_up(replaced)
        self.may_be_running(data["child"], data["tool"])
        if "fingerprints" in data:
            self.fingerprints[data["child"]] = data["fingerprints"]

    def ended(self, child: str, *, for_good: bool, given_up: bool) -> None:
        """`for_good` says that no later call can go on with this child."""
        self.running.discard(child)
        if not given_up:
            self.unheard.pop(child, None)
        self.take_up(child)
        if for_good:
            self.fingerprints.pop(child, None)
            return
        for fingerprint in self.fingerprints.get(child, ()):
            self._unfinished[fingerprint] = child
        if given_up:
            self.given_up.add(child)

    def try_ended(self, until: float) -> None:
        """The run has failed or been cancelled. Its next try, if it has one, begins at `until`."""
        self.stale_until = dict.fromkeys(self.unheard, until)

    def unfinished(self, fingerprints: Sequence[str], taken: Container[str]) -> str | None:
        """The child that a call with these fingerprints goes on with, unless another call has `taken` it."""
        found = (self._unfinished.get(each) for each in fingerprints)
        return next((child for child in found if child and child not in taken), None)

    def take_up(self, child: str) -> None:
        """A call waits for this child again, so no other may go on with it."""
        self.given_up.discard(child)
        for fingerprint in self.fingerprints.get(child, ()):
            if self._unfinished.get(fingerprint) == child:
                del self._unfinished[fingerprint]
