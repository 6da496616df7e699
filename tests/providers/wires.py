"""The three wire formats as a server sees them: how it replies, and what it insists on in a request."""

import json
import re
from dataclasses import dataclass, replace
from itertools import pairwise

from perdure.infrastructure.providers.anthropic import AnthropicModel
from perdure.infrastructure.providers.openai import OpenAIModel
from perdure.infrastructure.providers.openai_compatible import OpenAICompatibleModel
from perdure.kernel.core.content import ChatMessage, Text, ToolResult, ToolUse
from perdure.kernel.llm.client import LLMRequest, LLMResponse
from perdure.kernel.tools.tool import ToolSpec
from tests.support.model_server import Stream

KEY = "sk-test-0123456789"
WEATHER = ToolSpec(
    "get_weather",
    "Look the weather up.",
    {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
)
NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True)
class Call:
    name: str = "get_weather"
    raw: str = '{"city": "Paris"}'
    id: str = "label_1"


def halves(text: str) -> list[str]:
    return [part for part in (text[: len(text) // 2], text[len(text) // 2 :]) if part]


def user(*blocks) -> ChatMessage:
    return ChatMessage("user", tuple(Text(block) if isinstance(block, str) else block for block in blocks))


def result(call_id: str, *blocks, **fields) -> ChatMessage:
    return ChatMessage("tool", (ToolResult(call_id, "get_weather", user(*blocks).blocks, **fields),))


def recorded(response: LLMResponse, turn: str = "t") -> list[ChatMessage]:
    """The reply as the runtime keeps it, with its own call ids, and then a result for each call."""
    blocks = tuple(
        replace(block, id=f"{turn}_{position}") if isinstance(block, ToolUse) else block
        for position, block in enumerate(response.blocks)
    )
    message = ChatMessage("assistant", blocks)
    return [message, *(result(call.id, "Sunny") for call in message.calls)]


async def ask(model, *messages, system="Be brief.", tools=(WEATHER,), on_text=None, **fields) -> LLMResponse:
    request = LLMRequest(system, messages or [user("Hi")], tools, **fields)
    return await model.generate(request, on_text or (lambda text: None))


class Messages:
    """Every format's `reply` reports 100 input tokens, 60 of them cached, and 10 output tokens."""

    provider, name, suffix, model_class = "anthropic", "claude-sonnet-4-6", "", AnthropicModel

    def reply(self, text="", *calls, signature="", cut=False) -> Stream:
        blocks = []
        if signature:
            deltas = [{"type": "thinking_delta", "thinking": part} for part in halves("Let me see.")]
            deltas.append({"type": "signature_delta", "signature": signature})
            blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
        if text:
            deltas = [{"type": "text_delta", "text": part} for part in halves(text)]
            blocks.append(({"type": "text", "text": ""}, deltas))
        for call in calls:
            deltas = [{"type": "input_json_delta", "partial_json": part} for part in halves(call.raw)]
            blocks.append(({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, deltas))
        return self.stream(blocks, "max_tokens" if cut else "tool_use" if calls else "end_turn")

    def stream(self, blocks, stop, usage=None, **delta) -> Stream:
        usage = usage or {"input_tokens": 40, "cache_read_input_tokens": 60, "output_tokens": 1}
        events = [{"type": "message_start", "message": {"content": [], "usage": usage}}, {"type": "ping"}]
        for index, (block, deltas) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += ({"type": "content_block_delta", "index": index, "delta": item} for item in deltas)
            events.append({"type": "content_block_stop", "index": index})
        totals = {"input_tokens": None, "output_tokens": 10}
        events.append({"type": "message_delta", "delta": {"stop_reason": stop, **delta}, "usage": totals})
        return Stream([*events, {"type": "message_stop"}])

    def without_end(self, stream: Stream) -> list:
        return list(stream.events[:-1])

    def overloaded(self) -> dict:
        return {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}

    def enforced(self, body: dict) -> dict | None:
        return body.get("output_config", {}).get("format", {}).get("schema")

    def tools(self, body: dict) -> dict:
        return {tool["name"]: tool["input_schema"] for tool in body.get("tools", ())}

    def check(self, body: dict) -> list[str]:
        """Asserts the provider's rules for a history, and returns its call ids."""
        messages, ids = body["messages"], []
        assert [message["role"] for message in messages] == (["user", "assistant"] * len(messages))[
            : len(messages)
        ]
        assert messages[-1]["role"] == "user"
        for before, message in pairwise([{"content": []}, *messages]):
            assert message["content"]
            assert message["content"][-1]["type"] != "thinking"
            asked = [block["id"] for block in before["content"] if block["type"] == "tool_use"]
            answers = [block.get("tool_use_id") for block in message["content"]]
            assert answers[: len(asked)] == asked and not any(answers[len(asked) :])
            ids += asked
            for block in message["content"]:
                assert block["type"] != "tool_result" or block["content"]
                assert all(part["text"].strip() for part in block.get("content", [block]) if "text" in part)
                if block["type"] == "tool_use":
                    assert NAME.fullmatch(block["name"]) and isinstance(block["input"], dict)
        assert len(set(ids)) == len(ids) and all(map(NAME.fullmatch, ids))
        return ids


class Responses:
    provider, name, suffix, model_class = "openai", "gpt-5.4-mini", "/v1", OpenAIModel

    def reply(self, text="", *calls, signature="", cut=False) -> Stream:
        items = []
        if signature:
            summary = [{"type": "summary_text", "text": "Let me see."}]
            items.append(
                {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": signature}
            )
        if text:
            content = [{"type": "output_text", "text": text, "annotations": []}]
            message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
            items.append(message | {"phase": "commentary" if calls else "final_answer", "content": content})
        for call in calls:
            item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "name": call.name}
            items.append(item | {"arguments": call.raw, "status": "incomplete" if cut else "completed"})
        return self.stream(items, "max_output_tokens" if cut else None)

    def stream(self, items, incomplete=None) -> Stream:
        events = [{"type": "response.created", "response": {"status": "in_progress", "error": None}}]
        for index, item in enumerate(items):
            begun = item | {key: "" for key in ("arguments", "encrypted_content") if key in item}
            events.append({"type": "response.output_item.added", "output_index": index, "item": begun})
            for part in item.get("content", ()):
                kind, text = part["type"], part.get("text") or part["refusal"]
                events += ({"type": f"response.{kind}.delta", "delta": half} for half in halves(text))
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        status = "incomplete" if incomplete else "completed"
        usage = {"input_tokens": 100, "output_tokens": 10, "input_tokens_details": {"cached_tokens": 60}}
        response = {
            "status": status,
            "output": items,
            "usage": usage,
            "incomplete_details": {"reason": incomplete},
        }
        return Stream([*events, {"type": f"response.{status}", "response": response}])

    def without_end(self, stream: Stream) -> list:
        return list(stream.events[:-1])

    def overloaded(self) -> dict:
        return {"type": "error", "code": "server_error", "message": "Overloaded"}

    def enforced(self, body: dict) -> dict | None:
        return body.get("text", {}).get("format", {}).get("schema")

    def tools(self, body: dict) -> dict:
        return {tool["name"]: tool["parameters"] for tool in body.get("tools", ())}

    def check(self, body: dict) -> list[str]:
        items = body["input"]
        calls = [item for item in items if item.get("type") == "function_call"]
        outputs = [item for item in items if item.get("type") == "function_call_output"]
        ids = [call["call_id"] for call in calls]
        assert ids == [output["call_id"] for output in outputs]
        assert len(set(ids)) == len(ids) and all(map(NAME.fullmatch, ids))
        assert all(output["output"] for output in outputs)
        for call in calls:
            assert NAME.fullmatch(call["name"]) and isinstance(json.loads(call["arguments"]), dict)
        for item, following in pairwise([*items, {}]):
            assert item.get("type") != "reasoning" or following.get("id")
            assert "role" not in item or item["content"]
        return ids


class Chat:
    provider, name, suffix, model_class = "openai-compatible", "qwen3:8b", "/v1", OpenAICompatibleModel

    def reply(self, text="", *calls, signature="", cut=False) -> Stream:
        deltas = [{"reasoning_content": part} for part in halves("Let me see." if signature else "")]
        deltas += ({"content": part} for part in halves(text))
        for index, call in enumerate(calls):
            first = {"index": index, "id": call.id, "function": {"name": call.name, "arguments": ""}}
            if signature and index == 0:
                first["extra_content"] = {"google": {"thought_signature": signature}}
            rest = ({"index": index, "function": {"arguments": part}} for part in halves(call.raw))
            deltas += ({"tool_calls": [fragment]} for fragment in (first, *rest))
        return self.stream(deltas, "length" if cut else "tool_calls" if calls else "stop")

    def stream(self, deltas, finish, usage=...) -> Stream:
        if usage is ...:
            usage = {
                "prompt_tokens": 100,
                "completion_tokens": 10,
                "prompt_tokens_details": {"cached_tokens": 60},
            }
        events = [{"choices": [{"delta": delta, "finish_reason": None}]} for delta in deltas]
        events.append({"choices": [{"delta": {}, "finish_reason": finish}]})
        return Stream([*events, {"choices": [], "usage": usage}, "data: [DONE]"])

    def without_end(self, stream: Stream) -> list:
        return list(stream.events[:-3])

    def overloaded(self) -> dict:
        return {"error": {"code": 503, "message": "Overloaded"}}

    def enforced(self, body: dict) -> dict | None:
        return body.get("response_format", {}).get("json_schema", {}).get("schema")

    def tools(self, body: dict) -> dict:
        return {tool["function"]["name"]: tool["function"]["parameters"] for tool in body.get("tools", ())}

    def check(self, body: dict) -> list[str]:
        messages, ids = body["messages"], []
        assert all(a["role"] != b["role"] or a["role"] == "tool" for a, b in pairwise(messages))
        assert messages[-1]["role"] != "assistant"
        for position, message in enumerate(messages):
            assert message["content"] or message["tool_calls"]
            assert message["role"] == "user" or isinstance(message["content"], str)
            for offset, call in enumerate(message.get("tool_calls", ()), 1):
                assert messages[position + offset]["tool_call_id"] == call["id"]
                assert NAME.fullmatch(call["function"]["name"])
                assert isinstance(json.loads(call["function"]["arguments"]), dict)
                ids.append(call["id"])
        assert len(set(ids)) == len(ids) and all(ids)
        return ids


MESSAGES, RESPONSES, CHAT = WIRES = Messages(), Responses(), Chat()


def model_for(wire, server, name=None, **settings):
    settings = {"api_key": KEY, "base_url": server.url + wire.suffix} | settings
    return wire.model_class(name or wire.name, **settings)


def configure(monkeypatch, wire, server) -> None:
    """Point the environment at the server, with the stray characters that real settings have."""
    prefix = wire.provider.upper().replace("-", "_")
    monkeypatch.setenv(f"{prefix}_BASE_URL", f"{server.url}{wire.suffix}/")
    monkeypatch.setenv(f"{prefix}_API_KEY", f"{KEY}\n")


def pydantic_ai_model(wire, server, name=None):
    """Pydantic AI's own model for this format."""
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
    from pydantic_ai.providers.anthropic import AnthropicProvider
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = (AnthropicProvider if wire is MESSAGES else OpenAIProvider)(
        api_key=KEY, base_url=server.url + wire.suffix
    )
    kind = {MESSAGES: AnthropicModel, RESPONSES: OpenAIResponsesModel, CHAT: OpenAIChatModel}[wire]
    return kind(name or wire.name, provider=provider)
