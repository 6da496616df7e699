"""The function that carries out each method of `table.METHODS`.

To add a method, give it a row there and a line here. The two are apart so that a client of the gateway can
import the table without the code that serves it.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from perdure.serving.gateway import (
    conversation,
    finding,
    inspecting,
    markdown,
    requests,
    runs,
    search,
    service,
    threads,
)
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.views import Json

HANDLERS: dict[str, Callable[[CallerScope, Any], Awaitable[Json]]] = {
    "runs.start": runs.runs_start,
    "runs.list": finding.runs_list,
    "runs.search": search.runs_search,
    "runs.resume_all": finding.runs_resume_all,
    "runs.cancel_all": finding.runs_cancel_all,
    "runs.get": runs.runs_get,
    "runs.inspect": inspecting.runs_inspect,
    "runs.tree": runs.runs_tree,
    "runs.events": runs.runs_events,
    "runs.record": runs.runs_record,
    "runs.prompt": runs.runs_prompt,
    "runs.cancel": runs.runs_cancel,
    "runs.resume": runs.runs_resume,
    "runs.rewind": runs.runs_rewind,
    "runs.signal": runs.runs_signal,
    "threads.list": threads.threads_list,
    "threads.get": conversation.threads_get,
    "threads.history": threads.threads_history,
    "threads.transcript": conversation.threads_transcript,
    "threads.attachment": conversation.threads_attachment,
    "threads.fork": threads.threads_fork,
    "threads.delete": threads.threads_delete,
    "callers.forget": threads.callers_forget,
    "requests.list": requests.requests_list,
    "requests.get": requests.requests_get,
    "requests.approve": requests.requests_approve,
    "requests.deny": requests.requests_deny,
    "requests.answer": requests.requests_answer,
    "requests.resolve": requests.requests_resolve,
    "requests.settle": requests.requests_settle,
    "topics.follow": service.topics_follow,
    "topics.unfollow": service.topics_unfollow,
    "topics.publish": service.topics_publish,
    "schedules.list": service.schedules_list,
    "schedules.set": service.schedules_set,
    "schedules.edit": service.schedules_edit,
    "schedules.delete": service.schedules_delete,
    "pauses.list": service.pauses_list,
    "pauses.pause": service.pauses_pause,
    "pauses.unpause": service.pauses_unpause,
    "agents.list": service.agents_list,
    "workers.list": service.workers_list,
    "tenants.list": service.tenants_list,
    "stats.get": service.stats_get,
    "stats.failures": service.stats_failures,
    "metrics.get": service.metrics_get,
    "markdown.parse": markdown.markdown_parse,
    "me.get": service.me_get,
}
