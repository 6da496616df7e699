"""What the adapter for another framework's tool provides.

Each framework can turn a tool's exception into text for the model. A timeout in the middle of a payment would
then look like a result, and the model would pay again. So an adapter lets every exception through.
"""

import base64
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from perdure.agents.schema_signature import Parse, SchemaSignature
from perdure.kernel.core.content import File, Image
from perdure.kernel.core.errors import NotExecuted
from perdure.kernel.tools.tool import ToolContext


class ForeignTool(ABC):
    """The function of a `FunctionTool`, with what the other framework knows of it."""

    name: str
    description: str
    schema: Mapping[str, Any]
    parse: Parse | None = None
    """The framework's own validation. Without it, the arguments are checked against the schema."""
    blocking: bool = False
    """True if the call runs a sync function, which it must do with `run_in_thread`."""
    timeout: float | None = None

    @cached_property
    def signature(self) -> SchemaSignature:
        return SchemaSignature(self, self.schema, f"Tool {self.name}", self.parse)

    @abstractmethod
    def check(self) -> None:
        """Raise `ConfigError` if the tool cannot work outside its own framework's loop."""

    async def __call__(self, ctx: ToolContext[Any], /, **arguments: Any) -> Any:
        return await self.call(ctx, arguments)

    @abstractmethod
    async def call(self, ctx: ToolContext[Any], arguments: dict[str, Any]) -> Any: ...

    async def needs_approval(self, arguments: Mapping[str, Any]) -> bool:
        """Whether the tool's own rule asks for a person."""
        return False


@contextmanager
def before_the_call() -> Iterator[None]:
    """For a tool's own checks. Whatever they raise, the tool has not run."""
    try:
        yield
    except NotExecuted:
        raise
    except Exception as error:
        raise NotExecuted(f"{type(error).__name__}: {error}") from error


def fields_of(model: Any) -> dict[str, Any]:
    """A pydantic model's values, under the names that its schema gives them."""
    return {
        info.validation_alias if isinstance(info.validation_alias, str) else name: getattr(model, name)
        for name, info in type(model).model_fields.items()
    }


def attachment(data: bytes, media_type: str) -> Image | File:
    return Image(data, media_type) if media_type.startswith("image/") else File(data, media_type)


def inline_attachment(url: Any) -> Image | File | None:
    """What a `data:` URL holds. Any other URL stays text, as nothing is fetched."""
    header, found, encoded = str(url).partition(";base64,")
    if not (found and header.startswith("data:")):
        return None
    return attachment(base64.b64decode(encoded), header.removeprefix("data:"))
