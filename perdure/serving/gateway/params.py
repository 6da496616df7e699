"""What the methods take. None has a caller, a priority or a budget: those are not a client's to choose."""

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, BeforeValidator, ConfigDict, Field

from perdure.fabric.internals import MAX_RATE, MIN_RATE, RATE, Overlap
from perdure.kernel.agent.starting import Busy
from perdure.kernel.core.decimals import as_floats
from perdure.kernel.core.options import MAX_NAME_BYTES, MAX_SECONDS, checked_name
from perdure.kernel.runtime.records import RequestKind, Status

MAX_PAGE = 1000
"""The most items of one page or batch, which bounds the work that one call can ask for."""
MAX_MARKDOWN = 100_000
"""The most characters that one call parses: about fifty pages."""

Name = Annotated[
    str, Field(min_length=1, max_length=MAX_NAME_BYTES), AfterValidator(lambda name: checked_name(name, "It"))
]
Limit = Annotated[int, Field(ge=1, le=MAX_PAGE)]
Reason = Annotated[str, Field(max_length=8000)]  # a few pages: it is stored, and may go to a model
Metadata = Annotated[dict[str, Any], AfterValidator(as_floats)]
Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS)]


def _no_number(given: Any) -> Any:
    """Or a number that is no duration, such as -5, would be read as a time near 1970."""
    if not (isinstance(given, datetime) or (isinstance(given, str) and ":" in given)):
        raise ValueError("Give seconds, or a time such as 2030-01-31T09:00:00Z")
    return given


Moment = Annotated[AwareDatetime, BeforeValidator(_no_number)]


class Params(BaseModel):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)


class ById(Params):
    id: Name


class Paged(Params):
    limit: Limit = 100
    after: Name | None = Field(None, description="The `next` of the page before.")


class Start(Params):
    agent: Name
    input: Any = Field(
        None,
        description="An agent needs a string, an object, or a list of strings and blocks such as "
        '`{"type": "image", "media_type": "image/png", "name": "a.png", "data": BASE64}`.',
    )
    id: Name | None = Field(None, description="The same id again gives the same run.")
    thread: Name | None = None
    busy: Busy = Busy.QUEUE
    delay: Seconds | None = None
    metadata: Metadata | None = Field(None, description="Only an owner may give it.")


class FindRuns(Paged):
    status: Status | None = None
    agent: Name | None = None
    thread: Name | None = None
    metadata: Annotated[str, Field(max_length=8000)] | Metadata | None = Field(
        None, description="Entries that a run must have: an object, or in a URL its JSON. For owners."
    )
    caller: Name | None = Field(None, description="For owners.")
    code: Name | None = Field(None, description="That of the failure or the block.")
    since: Seconds | Moment | None = Field(None, description="Started then or later: seconds ago, or a time.")
    until: Seconds | Moment | None = Field(None, description="Started before then.")
    parent: Name | None = None
    roots: bool = Field(False, description="Leave children out. Only owners list them in any case.")


class SearchRuns(FindRuns):
    q: Name | None = Field(None, description="An id or a thread. For owners also a caller, or key=value.")


class ResumeAll(FindRuns):
    dry_run: bool = Field(False, description="Say what would be done, and do nothing.")
    rate: float = Field(RATE, ge=MIN_RATE, le=MAX_RATE, description="The most runs a second.")


class CancelAll(ResumeAll):
    reason: Reason = ""
    force: bool = Field(False, description="End them now, running no code.")


class Events(ById):
    after: int = Field(0, ge=0, lt=2**31, description="The `seq` of the last event that you have.")
    limit: Limit = MAX_PAGE


class Prompt(ById):
    step: int | None = Field(None, ge=1, lt=2**31, description="Counted from 1. By default the last.")


class Subscribe(ById):
    after: str | None = Field(
        None, max_length=2**20, description="The cursor of the last event that you have."
    )


class Cancel(ById):
    reason: Reason = ""
    force: bool = Field(False, description="End it now, running no code. Only an owner may.")


class Rewind(ById):
    to: int = Field(ge=1, lt=2**31, description="The `seq` of the first event that is not kept.")
    rewind_id: Name | None = Field(None, description="The new run's id. The same again gives the same run.")


class Signal(ById):
    name: Name
    value: Any = None
    signal_id: Name | None = Field(None, description="A second signal with this id is dropped.")


class FindThreads(Paged):
    agent: Name | None = None
    search: str = Field(
        "",
        max_length=200,
        description="Words that the title or the name must have, in any case. A page may then be short, "
        "or empty, and still have a `next`.",
    )


class OfThread(Params):
    agent: Name
    thread: Name


class History(OfThread):
    limit: Limit = 100
    before: str | None = Field(None, min_length=1, max_length=2000, description="A message's id.")


class Attachment(OfThread):
    message: str = Field(min_length=1, max_length=2000, description="The message's id.")
    index: int = Field(0, ge=0, description="Its place among the message's attachments.")


class Fork(OfThread):
    at: str = Field(min_length=1, max_length=2000, description="The id of the last message to copy.")
    to: Name


class FindRequests(Paged):
    kind: RequestKind | None = None
    run_id: Name | None = None


class Decide(ById):
    seen: dict[str, Any] | None = Field(
        default=None, description="The arguments that were shown. If the request has others, it is refused."
    )


class Approve(Decide):
    arguments: dict[str, Any] | None = Field(None, description="They replace those of the same names.")
    reason: Reason = ""


class Deny(Decide):
    reason: Reason = ""


class Answer(ById):
    value: Any


class Resolve(Decide):
    outcome: Literal["done", "retry", "failed"]
    result: Any = None
    reason: Reason = ""


class SettleMany(Params):
    ids: list[Name] = Field(min_length=1, max_length=MAX_PAGE)
    outcome: Literal["approve", "deny", "done", "retry", "failed"]
    reason: Reason = ""


class Follower(Params):
    topic: Name
    agent: Name
    thread: Name | None = None


class Publish(Params):
    topic: Name
    payload: Any = None
    id: Name | None = None


class OfSchedule(Params):
    name: Name


class SetSchedule(OfSchedule):
    agent: Name
    input: Any = None
    cron: Name
    tz: Name = "UTC"
    overlap: Overlap = Overlap.SKIP
    catch_up: bool = False
    thread: Name | None = None
    replace: bool = Field(True, description="If false, a name that is taken is refused with `conflict`.")


class EditSchedule(OfSchedule):
    """What is left out stays as it is."""

    cron: Name | None = None
    tz: Name | None = None
    overlap: Overlap | None = None
    catch_up: bool | None = None
    input: Any = None


class Paused(Params):
    agent: Name | None = Field(description="Null stands for the whole tenant.")


def _not_too_long(texts: list[str]) -> list[str]:
    if sum(map(len, texts)) > MAX_MARKDOWN:
        raise ValueError(f"Together they have over {MAX_MARKDOWN:,} characters. Send fewer at a time")
    return texts


class Markdown(Params):
    texts: Annotated[list[str], Field(max_length=MAX_PAGE), AfterValidator(_not_too_long)]


class Figures(Params):
    since: Seconds = Field(86_400, description="How many seconds to look back.")
    agent: Name | None = None
