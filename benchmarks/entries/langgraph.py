"""LangGraph: a model node and a ToolNode, checkpointed with durability="sync".

The variant `delta` keeps the messages in the beta DeltaChannel. The variant `plain` has no checkpointer,
which is how LangGraph runs by default.
"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any, TypedDict

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.graph.message import _messages_delta_reducer
from langgraph.prebuilt import ToolNode, tools_condition

from benchmarks import workload


class DeltaState(TypedDict):
    messages: Annotated[list[AnyMessage], DeltaChannel(_messages_delta_reducer)]


class ScriptedModel(BaseChatModel):
    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _generate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        move = workload.decide(messages[0].text, len(messages), messages[-1].text)
        call = {"name": "add", "args": move.arguments, "id": move.call_id}
        reply = AIMessage("", tool_calls=[call]) if move.answer is None else AIMessage(move.answer)
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def _agenerate(self, messages: list[BaseMessage], *args: Any, **kwargs: Any) -> ChatResult:
        return self._generate(messages)


async def open_saver(sample: workload.Sample, stack: AsyncExitStack) -> BaseCheckpointSaver[str]:
    if sample.backend == "postgres":
        saver = await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(sample.database))
        await saver.setup()
        return saver
    if sample.backend == "sqlite":
        return await stack.enter_async_context(AsyncSqliteSaver.from_conn_string(sample.database))
    return InMemorySaver()


@asynccontextmanager
async def launch(sample: workload.Sample) -> AsyncIterator[workload.Run]:
    model, plain = ScriptedModel(), sample.variant == "plain"

    async def call_model(state: Any) -> dict[str, list[AIMessage]]:
        return {"messages": [await model.ainvoke(state["messages"])]}

    async def route(state: Any) -> str:  # async, or LangGraph would hop to a thread for it
        return tools_condition(state)

    async def run(run_id: str, prompt: str) -> str:
        config = {"configurable": {"thread_id": run_id}}
        start = {"messages": [HumanMessage(prompt)]} if prompt else None  # None resumes the thread
        state = await graph.ainvoke(start, config, durability=None if plain else "sync")
        return str(state["messages"][-1].text)

    builder = StateGraph(DeltaState if sample.variant == "delta" else MessagesState)
    builder.add_node("model", call_model)
    builder.add_node("tools", ToolNode([workload.adder(sample.case.payload)]))
    builder.add_edge(START, "model")
    builder.add_conditional_edges("model", route)
    builder.add_edge("tools", "model")
    async with AsyncExitStack() as stack:
        graph = builder.compile(checkpointer=None if plain else await open_saver(sample, stack))
        yield run
