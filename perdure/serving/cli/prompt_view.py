"""A model's request, with nothing shortened."""

from perdure.kernel.core.content import ContentBlock, File, Image, Reasoning, Text, ToolResult, ToolUse
from perdure.kernel.llm.client import LLMRequest
from perdure.serving.cli.terminal import out, styled
from perdure.serving.cli.wording import literal


def print_request(request: LLMRequest) -> None:
    _section("system", request.system)
    for tool in request.tools:
        native = [literal(tool.native)] if tool.native else []
        _section(f"tool {tool.name}", tool.description, literal(tool.schema), *native)
    if request.output_schema is not None:
        _section("output schema", literal(request.output_schema))
    _section("options", literal(request.options))
    for each in request.left_out:
        _section("left out", f"{each['attachment']}, for {each['model']}: {each['reason']}")
    for message in request.messages:
        _section(message.role, *(line for block in message.blocks for line in _lines(block)))


def _section(title: str, *texts: str) -> None:
    """Indented, no line of a text can pass for a title."""
    out.say(styled(title, "bold"))
    for text in filter(None, texts):
        out.write("  " + text.replace("\n", "\n  ") + "\n")
    out.say()


def _lines(block: ContentBlock) -> list[str]:
    match block:
        case Text():
            return [block.text]
        case Image() | File():
            return [f"<{block.media_type}, {len(block.data):,} bytes>"]
        case Reasoning():
            return [f"<reasoning> {block.text}"]
        case ToolUse():
            arguments = block.raw if block.arguments is None else literal(block.arguments)
            return [f"<call {block.id}> {block.name} {arguments}"]
        case ToolResult():
            label = f"<{'error' if block.is_error else 'result'} of {block.call_id}>"
            return [label, *(line for part in block.shown for line in _lines(part))]
    return [literal(block)]
