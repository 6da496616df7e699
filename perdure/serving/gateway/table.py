"""Every method, once. The HTTP routes, the OpenAPI document and JSON-RPC are made from this.

`handlers.py` lists the function that carries each one out.
"""

from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from perdure.fabric.internals import Batch, Metric, Pause, Recording, Stats
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import Trust
from perdure.serving.gateway import params as p
from perdure.serving.gateway import results as r

P = TypeVar("P", bound=p.Params)


class Method(NamedTuple):
    """One method of the gateway. `path` lies under /v1, and `trust` is the least that may call it."""

    name: str
    verb: str
    path: str
    trust: Trust
    params: type[p.Params]
    result: Any
    summary: str


_ALL = Trust.PUBLIC
_USER = Trust.USER
_OWNER = Trust.OWNER
_RUN = "/runs/{id}"
_THREAD = "/threads/{agent}/{thread}"
_REQUEST = "/requests/{id}"
_TOPIC = "/topics/{topic}"
_SCHEDULE = "/schedules/{name}"

# fmt: off
METHODS = {each.name: each for each in [
    Method("runs.start", "POST", "/runs", _ALL, p.Start, r.RunOutcome, "Start a run"),
    Method("runs.list", "GET", "/runs", _ALL, p.FindRuns, r.Page[r.Run], "List runs, newest first"),
    Method("runs.search", "GET", "/search", _ALL, p.SearchRuns, r.Page[r.FoundRun],
           "Find runs by id, thread, caller or metadata"),
    Method("runs.get", "GET", _RUN, _ALL, p.ById, r.RunOutcome, "Get a run, with its output or error"),
    Method("runs.inspect", "GET", f"{_RUN}/inspection", _ALL, p.ById, r.Inspection,
           "Get a run, with what you can do with it"),
    Method("runs.tree", "GET", f"{_RUN}/tree", _ALL, p.ById, r.Tree, "List a run and all beneath it"),
    Method("runs.events", "GET", f"{_RUN}/events", _ALL, p.Events, r.Page[r.Event], "Read a run's log"),
    Method("runs.record", "GET", f"{_RUN}/recording", _OWNER, p.ById, Recording,
           "Get an ended run as a test case"),
    Method("runs.prompt", "GET", f"{_RUN}/prompt", _OWNER, p.Prompt, r.Prompt,
           "Read what the model was sent at a step"),
    Method("runs.cancel", "POST", f"{_RUN}/cancel", _ALL, p.Cancel, r.RunOutcome, "Ask a run to stop"),
    Method("runs.resume", "POST", f"{_RUN}/resume", _USER, p.ById, r.RunOutcome,
           "Continue a blocked or failed run"),
    Method("runs.resume_all", "POST", "/runs/resume", _OWNER, p.ResumeAll, Batch,
           "Resume the runs that pass the filters"),
    Method("runs.cancel_all", "POST", "/runs/cancel", _OWNER, p.CancelAll, Batch,
           "Cancel the runs that pass the filters"),
    Method("runs.rewind", "POST", f"{_RUN}/rewind", _OWNER, p.Rewind, r.RunOutcome,
           "Start a new run from an event of an ended one"),
    Method("runs.signal", "POST", f"{_RUN}/signal", _USER, p.Signal, r.Result,
           "Send a run a signal. A user may send only those that the gateway lists"),
    Method("threads.list", "GET", "/threads", _ALL, p.FindThreads, r.Page[r.Thread],
           "List threads, by their newest run"),
    Method("threads.get", "GET", _THREAD, _ALL, p.OfThread, r.ThreadState,
           "Get a thread's current run, queued messages and doubts"),
    Method("threads.history", "GET", f"{_THREAD}/history", _ALL, p.History, r.Page[r.Message],
           "Read the last messages, oldest first"),
    Method("threads.transcript", "GET", f"{_THREAD}/transcript", _ALL, p.History, r.Transcript,
           "Read the last messages with their writers and runs, and without attachments' data"),
    Method("threads.attachment", "GET", f"{_THREAD}/attachment", _ALL, p.Attachment, r.Attachment,
           "Get an image or file of a message"),
    Method("threads.fork", "POST", f"{_THREAD}/fork", _USER, p.Fork, r.Result,
           "Copy messages to a new thread"),
    Method("threads.delete", "DELETE", _THREAD, _OWNER, p.OfThread, r.Count,
           "Erase an idle thread, and count its runs"),
    Method("callers.forget", "DELETE", "/callers/{id}", _OWNER, p.ById, r.Count,
           "Erase a person, and count their threads"),
    Method("requests.list", "GET", "/requests", _ALL, p.FindRequests, r.Page[r.Request],
           "List the open requests that you can settle"),
    Method("requests.get", "GET", _REQUEST, _ALL, p.ById, r.Briefing,
           "Get an open request, with its root's input and conversation"),
    Method("requests.approve", "POST", f"{_REQUEST}/approve", _ALL, p.Approve, r.Result, "Let a call run"),
    Method("requests.deny", "POST", f"{_REQUEST}/deny", _ALL, p.Deny, r.Result, "Refuse a call"),
    Method("requests.answer", "POST", f"{_REQUEST}/answer", _ALL, p.Answer, r.Result, "Answer a question"),
    Method("requests.resolve", "POST", f"{_REQUEST}/resolve", _OWNER, p.Resolve, r.Result, "Settle a doubt"),
    Method("requests.settle", "POST", "/requests/settle", _ALL, p.SettleMany, r.Items[r.Settled],
           "Settle many alike, each with its own error"),
    Method("topics.follow", "POST", f"{_TOPIC}/follow", _OWNER, p.Follower, r.Result, "Add a follower"),
    Method("topics.unfollow", "POST", f"{_TOPIC}/unfollow", _OWNER, p.Follower, r.Result,
           "Remove a follower"),
    Method("topics.publish", "POST", f"{_TOPIC}/publish", _OWNER, p.Publish, r.Count,
           "Publish, and count the followers"),
    Method("schedules.list", "GET", "/schedules", _OWNER, p.Params, r.Items[r.ListedSchedule],
           "List schedules"),
    Method("schedules.set", "PUT", _SCHEDULE, _OWNER, p.SetSchedule, r.Result, "Add or replace a schedule"),
    Method("schedules.edit", "POST", f"{_SCHEDULE}/edit", _OWNER, p.EditSchedule, r.Result,
           "Change a schedule's times or input, and keep the rest"),
    Method("schedules.delete", "DELETE", _SCHEDULE, _OWNER, p.OfSchedule, r.Count, "Remove a schedule"),
    Method("pauses.list", "GET", "/pauses", _OWNER, p.Params, r.Items[Pause], "List what is paused"),
    Method("pauses.pause", "POST", "/pause", _OWNER, p.Paused, r.Result, "Pause an agent or the tenant"),
    Method("pauses.unpause", "POST", "/unpause", _OWNER, p.Paused, r.Count, "Lift a pause"),
    Method("agents.list", "GET", "/agents", _ALL, p.Params, r.Items[r.Agent],
           "List the agents that you can start"),
    Method("workers.list", "GET", "/workers", _OWNER, p.Params, r.Items[r.Worker],
           "List the live workers, for the default tenant's owner"),
    Method("tenants.list", "GET", "/tenants", _OWNER, p.Params, r.Items[str],
           "List the tenants that have a run, for the default tenant's owner"),
    Method("stats.get", "GET", "/stats", _OWNER, p.Figures, Stats, "Get the figures, with their series"),
    Method("stats.failures", "GET", "/stats/failures", _OWNER, p.Figures, r.Items[r.Failures],
           "Count all failed runs by code, the commonest first"),
    Method("metrics.get", "GET", "/metrics", _OWNER, p.Params, r.Items[Metric],
           "Get all tenants' metrics, for the default tenant's owner"),
    Method("markdown.parse", "POST", "/markdown", _ALL, p.Markdown, r.Items[list[r.Node]],
           "Turn Markdown into nodes, in which HTML stays text"),
    Method("me.get", "GET", "/me", _ALL, p.Params, r.Me, "Say who you are"),
]}

STREAM = Method("runs.subscribe", "GET", f"{_RUN}/stream", _ALL, p.Subscribe, r.StreamEvent,
                "Follow a run's tree, with live text")
# fmt: on


def checked(model: type[P], given: Any) -> P:
    """Validate a call's parameters. The error names the first that is wrong, and never quotes its value."""
    try:
        return model.model_validate(given)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        name = ".".join(map(str, problem["loc"]))[:80]
        if problem["type"] == "extra_forbidden":
            known = ", ".join(model.model_fields) or "none"
            raise InvalidInput(f"There is no parameter {name}. The parameters are: {known}.") from None
        what = f"The parameter {name} is" if name else "The parameters are"
        why = problem["msg"].removeprefix("Value error, ").rstrip(".")
        raise InvalidInput(f"{what} wrong: {why}.") from None
