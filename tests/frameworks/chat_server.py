"""A scripted Chat Completions server, for the real clients of OpenAI Agents and LangChain."""

import json

from tests.support.model_server import Stream


def call(name, /, **arguments):
    return name, json.dumps(arguments)


def reply(*parts, step=0, finish=None):
    """Each part is a piece of text or a call."""
    deltas = [{"role": "assistant", "content": each} for each in parts if isinstance(each, str)]
    calls = [each for each in parts if isinstance(each, tuple)]
    for index, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": arguments}
        made = {"index": index, "id": f"call_{step}_{index}", "type": "function", "function": function}
        deltas.append({"role": "assistant", "tool_calls": [made]})
    choices = [{"index": 0, "delta": each} for each in deltas]
    choices.append({"index": 0, "delta": {}, "finish_reason": finish or ("tool_calls" if calls else "stop")})
    chunk = {"id": f"chat_{step}", "object": "chat.completion.chunk", "created": 1, "model": "gpt-4o"}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    events = [{**chunk, "choices": [each]} for each in choices]
    return Stream([*events, {**chunk, "choices": [], "usage": usage}, "data: [DONE]"])


def script(server, *turns):
    """Turn N answers a request that holds N replies. After the last, the answer is what the tools said."""

    def judge(body):
        step = sum(each["role"] == "assistant" for each in body["messages"])
        if step >= len(turns):
            return reply(" | ".join(said(body, "tool")) or "Nothing.", step=step)
        return reply(*(turns[step] if isinstance(turns[step], list) else [turns[step]]), step=step)

    server.judge = judge


def said(body, role):
    contents = [each.get("content") or "" for each in body["messages"] if each["role"] == role]
    return [each if isinstance(each, str) else "".join(part["text"] for part in each) for each in contents]
