"""A request, reduced to what one provider accepts, and kept from one step of a run to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from perdure.infrastructure.providers import schemas
from perdure.infrastructure.providers.encoding import BodyEncoder
from perdure.infrastructure.providers.transcript import Transcript
from perdure.kernel.llm.client import GenerationOptions, LLMRequest
from perdure.kernel.tools.tool import ToolSpec


@dataclass(slots=True)
class Prompt:
    """A request in which everything can be sent. `schema` is the one for the provider to enforce."""

    system: str
    tools: Sequence[ToolSpec]
    schema: schemas.Schema | None
    transcript: Transcript
    options: GenerationOptions
    made_from: tuple[Any, ...]
    encoder: BodyEncoder = field(default_factory=BodyEncoder)

    def can_extend_to(self, request: LLMRequest) -> bool:
        return self.made_from == beginning(request) and self.transcript.can_extend_to(request.messages)


def beginning(request: LLMRequest) -> tuple[Any, ...]:
    """All that a prompt is made from, besides the messages."""
    return request.system, tuple(request.tools), request.output_schema, request.options


@dataclass(frozen=True, slots=True)
class _SameTools:
    """A key for a cache, as a schema cannot be hashed. It holds the tools, so that their ids stay theirs."""

    ids: tuple[int, ...]
    tools: Sequence[ToolSpec] = field(compare=False)


def offered_tools(tools: Sequence[ToolSpec], provider: str, follows_references: bool) -> Sequence[ToolSpec]:
    """`schemas.offered`, worked out once for all the runs that have these very tools."""
    return _offered(_SameTools(tuple(map(id, tools)), tuple(tools)), provider, follows_references)


@lru_cache(maxsize=256)  # as many as the engine keeps of prompts' beginnings
def _offered(same: _SameTools, provider: str, follows_references: bool) -> Sequence[ToolSpec]:
    return tuple(schemas.offered(same.tools, provider, follows_references=follows_references))
