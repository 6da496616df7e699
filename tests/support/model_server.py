"""A loopback server that plays recorded answers to the providers' SDKs."""

import json
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal


@dataclass(frozen=True)
class Stream:
    """Server-sent events: a dict is sent as JSON, a string as it is.

    `end` is a proper end of the body, a dropped connection, or silence until the client hangs up.
    """

    events: Sequence[dict | str]
    end: Literal["clean", "broken", "silent"] = "clean"


@dataclass(frozen=True)
class Status:
    code: int
    body: Any = ""
    headers: Mapping[str, str] = field(default_factory=dict)


class HangUp:
    """The connection is closed with no answer."""


@dataclass(frozen=True)
class Received:
    path: str
    headers: dict[str, str]
    raw: bytes
    client_port: int

    @property
    def body(self) -> dict:
        return json.loads(self.raw)


class ModelServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.answers: deque[Stream | Status] = deque()
        self.judge: Callable[[dict], Stream | Status] | None = None
        """If set, it answers each request from its body, in place of the queue."""
        self.requests: list[Received] = []
        self.hung_up = threading.Event()
        self.refusal: Callable[[Received], Status | None] = lambda request: None
        """Sees each request first. One that it refuses uses up no answer."""

    def answer(self, *answers: Stream | Status) -> None:
        """Queue one answer for each request to come."""
        self.answers.extend(answers)

    @property
    def last(self) -> dict:
        return self.requests[-1].body


@contextmanager
def model_server() -> Iterator[ModelServer]:
    with ModelServer() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: ModelServer

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()
        self.server.hung_up.set()

    def log_message(self, format: str, *args: object) -> None:
        pass

    def do_POST(self) -> None:
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(self.path, headers, raw, self.client_address[1])
        self.server.requests.append(request)
        if refusal := self.server.refusal(request):
            self._send_status(refusal)
            return
        if self.server.judge:
            self.server.answer(self.server.judge(json.loads(raw)))
        answer = self.server.answers.popleft() if self.server.answers else Status(418, "No answer is queued.")
        if isinstance(answer, Status):
            self._send_status(answer)
        elif isinstance(answer, HangUp):
            self.close_connection = True
        else:
            self._send_stream(answer)

    def _begin(self, code: int, headers: Mapping[str, str]) -> None:
        self.send_response(code)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def _send_status(self, answer: Status) -> None:
        is_text = isinstance(answer.body, str | bytes)
        body = answer.body if is_text else json.dumps(answer.body)
        body = body.encode() if isinstance(body, str) else body
        kind = "text/html" if is_text else "application/json"
        self._begin(answer.code, {"Content-Type": kind, "Content-Length": str(len(body)), **answer.headers})
        self.wfile.write(body)

    def _send_stream(self, answer: Stream) -> None:
        self._begin(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        for event in answer.events:
            if isinstance(event, dict):
                name = f"event: {event['type']}\n" if "type" in event else ""
                event = f"{name}data: {json.dumps(event)}"
            frame = f"{event}\n\n".encode()
            self.wfile.write(b"%x\r\n%s\r\n" % (len(frame), frame))
        if answer.end == "clean":
            self.wfile.write(b"0\r\n\r\n")
            return
        if answer.end == "silent":
            self.rfile.read(1)
        self.close_connection = True
