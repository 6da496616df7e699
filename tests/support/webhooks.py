"""A receiver of webhooks on a loopback port, which verifies them with the standard's own library."""

import base64
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from standardwebhooks import Webhook

SECRET = "whsec_" + base64.b64encode(b"the key of the tests' own webhook").decode()
PATH = "/hooks/T0KEN-in-the-path"


class Receiver(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.settings = {"webhook": {"url": f"http://127.0.0.1:{self.server_port}{PATH}", "secret": SECRET}}
        self.posts = []
        """The body and the headers of each."""
        self.status = 204
        self.may_answer = threading.Event()
        self.may_answer.set()

    def messages(self, secret=SECRET):
        """Raises unless every signature is right."""
        return [Webhook(secret).verify(body, headers) for body, headers in self.posts]

    def ids(self):
        return [headers["webhook-id"] for _, headers in self.posts]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.posts.append((body, {name.lower(): value for name, value in self.headers.items()}))
        self.server.may_answer.wait()
        self._answer(self.server.status)

    def do_GET(self):
        self._answer(200)

    def _answer(self, status):
        with suppress(OSError):  # the worker has been killed
            self.send_response(status, f"About {self.path}")
            self.send_header("location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def receiving():
    with Receiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield receiver
        finally:
            receiver.may_answer.set()
            receiver.shutdown()
