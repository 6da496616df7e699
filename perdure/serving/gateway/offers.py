"""An agent as it is offered to a caller who is to start it."""

from perdure.agents.values import schema_of
from perdure.serving.gateway.session import Session
from perdure.serving.gateway.views import Json


async def offer(session: Session, name: str) -> Json:
    """Its `name`, `description`, whether it `takes_input`, and the JSON Schema of that `input`.

    Raises `NotFound` unless the caller may start it. Of an agent that only a worker has, little is known.
    """
    scope = session._scope
    await scope.check_agent(name)
    if (agent := scope.internals.agents.get(name)) is None:
        return {"name": name, "description": "", "takes_input": True, "input": None}
    kind = agent.profile.input
    return {
        "name": name,
        "description": agent.profile.description,
        "takes_input": kind is not None,
        "input": None if kind is None else schema_of(kind),
    }
