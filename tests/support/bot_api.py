"""Telegram's Bot API on loopback, with the rules that a bot can break."""

import itertools
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote

from tests.support.waiting import eventually

SECRET = "loopback-only_0123456789abcdefghijk"
TOKEN = f"7000:{SECRET}"
BOT = {"id": 7000, "is_bot": True, "first_name": "Test", "username": "test_bot"}


class Refusal(Exception):
    def __init__(self, code, description, **parameters):
        self.body = {"ok": False, "error_code": code, "description": description, "parameters": parameters}


def _user(id):
    return {"id": id, "is_bot": False, "first_name": f"user {id}"}


def _chat(id):
    return {"id": id, "type": "private" if id > 0 else "supergroup"}


class BotAPI:
    def __init__(self):
        self.updates, self.sent, self.calls, self.responses, self.files = [], [], [], {}, {}
        self.conflicts = 0
        self.fault = lambda method, parameters: None
        """Called before each call. It may raise a `Refusal`."""
        self._ids, self._changed, self._poller = itertools.count(1), threading.Condition(), None

    def __enter__(self):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.api = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def push(self, **update):
        with self._changed:
            self.updates.append({"update_id": next(self._ids), **update})
            self._changed.notify_all()

    def write(self, user, text=None, *, chat=None, **more):
        message = {"message_id": next(self._ids), "date": 1, "chat": _chat(chat or user), "from": _user(user)}
        message |= more | ({"text": text} if text else {})
        self.push(message=message)
        return message

    def photo(self, data):
        id = f"file{next(self._ids)}"
        self.files[id] = data
        return [
            {"file_id": each, "file_unique_id": each, "width": size, "height": size}
            for each, size in [("thumbnail", 90), (id, 800)]
        ]

    async def press(self, user, message, label=None, *, data=None):
        """Gives what the bot shows to that user."""
        id = str(next(self._ids))
        query = {"id": id, "from": _user(user), "chat_instance": "1", "message": dict(message)}
        self.push(callback_query={**query, "data": data or self.buttons(message)[label]})
        return await eventually(lambda: self.responses.get(id))

    def buttons(self, message):
        rows = message.get("reply_markup", {}).get("inline_keyboard", [])
        return {button["text"]: button["callback_data"] for row in rows for button in row}

    def texts(self, chat):
        return [each["text"] for each in self.sent if each["chat"]["id"] == chat]

    async def shown(self, chat, text):
        """The first message in the chat that holds the text."""
        return await eventually(
            lambda: next((m for m in self.sent if m["chat"]["id"] == chat and text in m["text"]), None), 30
        )

    def getMe(self):
        return BOT

    def getUpdates(self, offset=0, timeout=0, **_):
        with self._changed:
            self.updates = [each for each in self.updates if each["update_id"] >= int(offset)]
            self._poller = me = object()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self.updates or self._poller is not me, float(timeout))
            if self._poller is not me:
                self.conflicts += 1
                raise Refusal(409, "Conflict: terminated by other getUpdates request")
            return self.updates[:100]

    def sendMessage(self, chat_id, text="", reply_markup="{}", **options):
        if not text.strip() or len(text.encode("utf-16-le")) > 2 * 4096:
            raise Refusal(400, "Bad Request: message is empty or too long")
        message = {"message_id": next(self._ids), "date": 1, "chat": _chat(int(chat_id)), "from": BOT}
        message["text"] = text
        if "inline_keyboard" in (markup := json.loads(reply_markup)):
            message["reply_markup"] = markup
        if any(len(data.encode()) > 64 for data in self.buttons(message).values()):
            raise Refusal(400, "Bad Request: BUTTON_DATA_INVALID")
        self.sent.append(message)
        return message

    def editMessageReplyMarkup(self, message_id, **_):
        [message] = [each for each in self.sent if each["message_id"] == int(message_id)]
        if not message.pop("reply_markup", None):
            raise Refusal(400, "Bad Request: message is not modified")
        return message

    def answerCallbackQuery(self, callback_query_id, text, **_):
        self.responses[callback_query_id] = text
        return True

    def getFile(self, file_id):
        if not self.files.get(file_id):
            raise Refusal(400, "Bad Request: file is too big")
        return {"file_id": file_id, "file_unique_id": file_id, "file_path": f"photos/{file_id}"}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200, self.server.api.files[unquote(self.path).removeprefix(f"/file/bot{TOKEN}/photos/")])

    def do_POST(self):
        api, (bot, method) = self.server.api, self.path[1:].split("/")
        parameters = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
        api.calls.append((method, parameters))
        try:
            if bot != f"bot{TOKEN}":
                raise Refusal(401, "Unauthorized")
            api.fault(method, parameters)
            body = {"ok": True, "result": getattr(api, method)(**parameters)}
        except Refusal as refusal:
            body = refusal.body
        self._reply(body.get("error_code", 200), json.dumps(body).encode())

    def _reply(self, status, body):
        with suppress(OSError):  # the bot has gone
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
