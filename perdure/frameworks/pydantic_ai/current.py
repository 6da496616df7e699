"""The run that Pydantic AI's loop is in. One agent serves many runs, so its hooks have to look that up."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from pydantic_ai.models import Model

from perdure.agents.guest import GuestContext
from perdure.infrastructure.providers.pricing import Price


@dataclass
class HostedRun:
    ctx: GuestContext
    price: Price | None
    streams: bool
    has_fallback: bool
    """Whether the agent turns to another model itself, so that an outage is not to be waited out."""
    model: Model | None = None
    """That of the request which is being made."""
    tools: set[str] = field(default_factory=set)
    """The names of those whose calls are recorded."""
    unapproved: set[str] = field(default_factory=set)
    """The ids of the calls that Pydantic AI takes for approved, though no person has been asked yet."""


CURRENT: ContextVar[HostedRun | None] = ContextVar("perdure_pydantic_ai_run", default=None)
"""Set only in the body. Inside a tool or a model call, which are recorded whole, it is None."""


def current() -> HostedRun:
    run = CURRENT.get()
    assert run is not None
    return run
