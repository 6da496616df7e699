"""How users' values go into a run's log and come back, which depends on the run's format."""

from collections.abc import Mapping
from typing import Any

from perdure.agents import values
from perdure.agents.arriving import with_digits
from perdure.agents.booleans import check_numbers
from perdure.agents.delegation import AgentTool
from perdure.agents.editing import Editing
from perdure.agents.tool import FunctionTool
from perdure.kernel.core.decimals import amounts_by_schema
from perdure.kernel.core.schemas import field_of
from perdure.kernel.storage.codec import ObjectCodec, visible
from perdure.kernel.tools.native import ProviderDefinedTool
from perdure.kernel.tools.tool import Gated

Arguments = Mapping[str, Any]


class Recording:
    """Turns users' values into what the log holds, and back.

    A value is *fixed* once: validated, with its generated defaults. From then on it is only restored, so
    every replay sees the same value. `what` names the value in an error.
    """

    fixes = True

    def __init__(self, codec: ObjectCodec) -> None:
        self.codec = codec

    def stored(self, value: Any, what: str) -> Any:
        """A copy of the value as the log will hold it. Raises `Unstorable`."""
        return self.codec.stored(value, what)

    def digest(self, value: Any) -> str:
        return self.codec.digest(value)

    def fix(self, given: Any, kind: Any, what: str) -> Any:
        """Validate a value, and return it as it is stored. Raises `InvalidInput`."""
        values.check_booleans(given, kind, what)
        return values.fixed(given, values.validate(given, kind, what), kind, self.codec, what)

    def restore(self, fixed: Any, kind: Any, what: str) -> Any:
        return values.restore(fixed, kind, what)

    def fix_result(self, result: Any, kind: Any, what: str, *, is_valid: bool = False) -> Any:
        """A result as it is stored. Raises `Unstorable`."""
        return values.fixed_result(result, kind, self.codec, what, is_valid=is_valid)

    def restore_result(self, fixed: Any, kind: Any) -> Any:
        return values.restore_result(fixed, kind)

    def decoded_arguments(self, tool: Gated, asked: Arguments) -> Arguments:
        """Decode arguments that came as JSON, in which bytes are base64. Raises `InvalidInput`."""
        typed = self._typed(tool)
        return typed.decoded(asked) if typed else asked

    def with_amounts(self, tool: Gated, asked: Arguments) -> Any:
        """The arguments for comparing, in which 100.1 and "100.10" are the same for a `Decimal`."""
        typed = self._typed(tool)
        return typed.with_amounts(asked) if typed else amounts_by_schema(asked, tool.spec.schema)

    def fix_arguments(self, tool: Gated, asked: Arguments) -> Arguments:
        if typed := self._typed(tool):
            return typed.fix(asked, self.codec)
        check_numbers(asked, tool.spec.schema, "The call")
        return asked

    def fix_edit(self, tool: Gated, fixed: Arguments, edited: Arguments) -> Arguments:
        edited = {name: with_digits(edit, field_of(tool.spec.schema, name)) for name, edit in edited.items()}
        if typed := self._typed(tool):
            is_unchanged = Editing(self.codec).is_unchanged
            edits = {
                name: edit
                for name, edit in edited.items()
                if name not in fixed or not is_unchanged(fixed[name], edit)
            }
            check_numbers(edits, typed.spec.schema, "The edit")
            return typed.fix_edit(fixed, edited, self.codec)
        self.restore_arguments(tool, edited)
        return edited

    def restore_arguments(self, tool: Gated, fixed: Arguments) -> Arguments:
        """The arguments as the tool takes them. Each call of this makes new objects."""
        typed = self._typed(tool)
        return typed.restore(fixed) if typed else tool.validate(visible(dict(fixed)))

    def _typed(self, tool: Gated) -> FunctionTool[..., Any] | AgentTool | None:
        """The tool, if it has annotations to restore by. Another, such as an MCP server's, takes data."""
        inner = tool.tool if isinstance(tool, ProviderDefinedTool) else tool
        return inner if isinstance(inner, FunctionTool | AgentTool) else None


class FlatRecording(Recording):
    """Format 1 stores bare data as it was given, and validates it whenever it is read.

    Its runs go on in that way, because their keys depend on it.
    """

    fixes = False

    def stored(self, value: Any, what: str) -> Any:
        return self.codec.flatten(value, what)

    def digest(self, value: Any) -> str:
        return self.codec.flat_digest(value)

    def fix(self, given: Any, kind: Any, what: str) -> Any:
        values.check_booleans(given, kind, what)
        values.validate(given, kind, what)
        return given

    def restore(self, fixed: Any, kind: Any, what: str) -> Any:
        return values.validate(fixed, kind, what)

    def fix_result(self, result: Any, kind: Any, what: str, *, is_valid: bool = False) -> Any:
        return self.stored(result, what)

    def restore_result(self, fixed: Any, kind: Any) -> Any:
        return values.validated_result(fixed, kind)

    def _typed(self, tool: Gated) -> None:
        return None


def recording(format: int, codec: ObjectCodec) -> Recording:
    return FlatRecording(codec) if format == 1 else Recording(codec)
