"""Advice for somebody who gives another framework's agent where one of ours is wanted."""

_ONE_LINE = "Make it durable first: perdure.durable(agent, name=...)."
_ADVICE = {
    ("pydantic_ai", "AbstractAgent"): f"an agent of Pydantic AI. {_ONE_LINE}",
    ("agents", "AgentBase"): f"an agent of OpenAI Agents. {_ONE_LINE}",
    ("langgraph", "Pregel"): (
        "a graph of LangChain or LangGraph. If create_agent made it, write instead: "
        "perdure.durable(create_agent, name=..., model=..., tools=[...])."
    ),
}


def unwrapped(candidate: object) -> str | None:
    """What this is and what to do about it, to end a sentence. None if it is no such agent.

    The agent itself is not quoted, as that would fill a screen with its prompts and its model's settings.
    """
    for kind in type(candidate).__mro__:
        if advice := _ADVICE.get((kind.__module__.partition(".")[0], kind.__name__)):
            return advice
    return None
