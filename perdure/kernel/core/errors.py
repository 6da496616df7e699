"""Every error that Perdure raises. Each message names the thing, the cause and the way out."""

from collections.abc import Sequence
from typing import Any


class PerdureError(Exception):
    """The base class of every error that Perdure raises."""


class ConfigError(PerdureError, ValueError):
    """A URL, setting, agent or tool is defined in a way that cannot work."""


class InvalidInput(PerdureError, ValueError):
    """A value given to one call is wrong. Nothing was changed."""


class Unstorable(InvalidInput):
    """A value would not come back from storage as it went in, or is too large."""


class Unavailable(PerdureError):
    """The database cannot be reached just now. A write may or may not have been applied."""


class Contended(Unavailable):
    """Another transaction holds something that this write needs. Other writes can go on."""


class StorageFull(Unavailable):
    """The database has no room. The write was not applied."""


class KeyRequired(Unavailable):
    """The database was sealed with an `encryption_key` that this process lacks. Nothing was written.

    To a run it is an outage, so the run goes on with a worker that has the key.
    """


class Conflict(PerdureError):
    """The call contradicts what is already stored, such as a run id used with another input."""


class ThreadBusy(PerdureError):
    """The thread has an unfinished run."""


class RunNotFound(PerdureError, LookupError):
    """This tenant has no run with that id."""


class RunEnded(PerdureError):
    """The run has ended and takes no more messages."""


class RequestNotFound(PerdureError, LookupError):
    """This tenant has no request with that id."""


class AlreadySettled(PerdureError):
    """The request was settled another way first."""


class NotAllowed(PerdureError):
    """The caller may not do this."""


class Refused(PerdureError):
    """A limit kept the call out, and nothing was stored. Try again in `retry_after` seconds.

    `limit` is the name of that limit in the settings.
    """

    def __init__(self, message: str, limit: str = "", retry_after: float = 0) -> None:
        super().__init__(message)
        self.limit = limit
        self.retry_after = retry_after


class RunFailed(PerdureError):
    """The run ended without an output. `code` is for programs, `message` for people."""

    def __init__(self, run_id: str, code: str, message: str) -> None:
        super().__init__(run_id, code, message)
        self.run_id = run_id
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"Run {self.run_id} failed ({self.code}): {self.message}"


class RunCancelled(PerdureError):
    """The run was cancelled."""

    def __init__(self, run_id: str, reason: str = "") -> None:
        super().__init__(run_id, reason)
        self.run_id = run_id
        self.reason = reason

    def __str__(self) -> str:
        return f"Run {self.run_id} was cancelled" + (f": {self.reason}" if self.reason else ".")


class RunPaused(PerdureError):
    """A blocking call cannot go on without a person. `requests` are the ones to settle."""

    def __init__(self, message: str, run_id: str = "", requests: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.run_id = run_id
        self.requests = tuple(requests)


class ToolFailed(PerdureError):
    """A tool raised or was denied. `type` is the name of the error."""

    def __init__(self, tool: str, type: str, message: str) -> None:
        super().__init__(tool, type, message)
        self.tool = tool
        self.type = type
        self.message = message

    def __str__(self) -> str:
        return f"{self.tool} failed with {self.type}: {self.message}"


class NotExecuted(PerdureError):
    """A tool's promise that this attempt did not take effect, and can no longer take effect."""


class OutcomeUnknown(PerdureError):
    """A tool cannot tell whether this attempt took effect."""


class Stopped(PerdureError):
    """Fails the run in which it is raised, with this `code`."""

    def __init__(self, message: str, code: str = "stopped") -> None:
        super().__init__(message)
        self.code = code


class ModelError(Stopped):
    """A model call gave no usable response.

    `code` is one of `model_unavailable`, `rate_limited`, `quota_exhausted`, `context_overflow`,
    `model_auth` and `model_error`. `retry_after` is the provider's own hint, in seconds. `reached` is
    false if the server did not answer at all, so that its address may be wrong.
    """

    def __init__(
        self,
        message: str,
        code: str = "model_error",
        *,
        retryable: bool = False,
        retry_after: float | None = None,
        reached: bool = True,
    ) -> None:
        super().__init__(message, code)
        self.reached = reached
        self.retryable = retryable
        self.retry_after = retry_after
