"""The model's provider. It asks for an order's three tools, then answers with the receipt."""

import asyncio
import json
from collections import Counter

from benchmarks import chat_server
from benchmarks.soak.shop import LATENCY

OUTAGE = 10
"""In seconds. A call's first four tries fit in it."""


class Provider:
    def __init__(self) -> None:
        self.failed: Counter[tuple[int, int]] = Counter()
        """The tries that failed, by order and by the length of the conversation."""
        self._is_down = False

    async def go_down(self) -> bool:
        """Returns whether any request failed meanwhile."""
        before = self.failed.total()
        self._is_down = True
        await asyncio.sleep(OUTAGE)
        self._is_down = False
        return self.failed.total() > before

    async def answer(self, request: bytes) -> bytes | None:
        await asyncio.sleep(LATENCY)
        messages = json.loads(request)["messages"]
        order = next(int(each["content"]) for each in messages if each["role"] == "user")
        if self._is_down:
            self.failed[order, len(messages)] += 1
            return _FAILURES[order % len(_FAILURES)]
        if results := [each["content"] for each in messages if each["role"] == "tool"]:
            return chat_server.reply(content=results[1])
        arguments = json.dumps({"order": order})
        return chat_server.reply(
            tool_calls=[
                {"index": index, "id": f"call_{index}", "function": {"name": name, "arguments": arguments}}
                for index, name in enumerate(["look_up", "pay", "mail"])
            ]
        )


_FAILURES = [
    chat_server.response("503 Service Unavailable", "Content-Type: text/plain", "Overloaded."),
    chat_server.response("200 OK", "Content-Type: text/event-stream", 'data: {"choices": []}\n\n'),
    None,
]
"""An error, a stream that ends early, and a connection that is closed with no answer."""
