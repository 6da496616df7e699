"""Watches the agents that a guest's tools and callbacks run. See `perdure.agents.recorded_work`."""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from perdure.agents.recorded_work import RECORDED_WORK, RecordedWork
from perdure.frameworks.langchain.model import usage_of
from perdure.frameworks.models import with_listed_cost

_NODE = "langgraph_checkpoint_ns"
"""The key of the metadata that says in which task of which graph a call is made."""


class _Watcher(BaseCallbackHandler):
    raise_error = True
    run_inline = True

    def __init__(self, work: RecordedWork, own_node: str | None) -> None:
        self._work = work
        self._own_node = own_node

    def on_tool_start(self, serialized: Any, input_str: str, *, metadata: Any = None, **more: Any) -> None:
        # A tool may call another as it calls any function. Only in another graph has a model chosen the call.
        if (metadata or {}).get(_NODE) not in (None, self._own_node):
            self._work.check_inner_tool(serialized["name"])

    def on_llm_end(self, response: Any, **more: Any) -> None:
        for choices in filter(None, response.generations):
            message: Any = getattr(choices[0], "message", None)
            if counts := getattr(message, "usage_metadata", None):
                name = message.response_metadata.get("model_name", "")
                self._work.used.append(with_listed_cost(usage_of(counts), name))


# LangChain adds this handler to every call, even to one that is given callbacks of its own.
_WATCHER: ContextVar[_Watcher | None] = ContextVar("perdure_langchain_watcher", default=None)
register_configure_hook(_WATCHER, inheritable=True)


def watch(own_node: str | None = None) -> None:
    """Inside a tool or a callback: begin to watch it. `own_node` is the graph's task that has called it."""
    work = RECORDED_WORK.get()
    assert work is not None
    _WATCHER.set(_Watcher(work, own_node))


def watched_config(config: Mapping[str, Any]) -> Any:
    """Inside a tool or a callback of a graph: the config for its work outside that graph."""
    metadata = config.get("metadata", {})
    watch(metadata.get(_NODE))
    # The rest of LangGraph's keys lead back into the graph's task, which a replay makes anew.
    configurable = {
        key: each
        for key, each in config.get("configurable", {}).items()
        if not key.startswith(("__pregel", "checkpoint")) or key == "__pregel_runtime"
    }
    return {"configurable": configurable, "metadata": metadata}
