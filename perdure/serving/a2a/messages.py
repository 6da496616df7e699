"""What a client's message does: it starts a run, or answers a run's question. A second copy does neither."""

import hashlib
import json
from contextlib import suppress
from typing import Any

from a2a.utils.errors import ContentTypeNotSupportedError, UnsupportedOperationError

from perdure.agents.arriving import read_json
from perdure.capabilities.a2a.parts import EXACT_BELOW, IN_REPLY_TO, has_inexact_number, value_in
from perdure.infrastructure.serving_factory import plain
from perdure.kernel.core.content import File, Image
from perdure.kernel.core.errors import InvalidInput, RunNotFound
from perdure.kernel.runtime.records import Status
from perdure.serving import long_numbers
from perdure.serving.a2a import tasks
from perdure.serving.gateway import Session, replying
from perdure.serving.gateway.views import Json


async def start(session: Session, agent: Json, message: Json) -> Json:
    """Start the run for this message, or find the one that it has started."""
    # Owners share their names, so the caller is part of the digest.
    named = json.dumps([session.identity.caller.id, agent["name"], message["messageId"]])
    digest = hashlib.sha256(named.encode()).hexdigest()[:24]
    id = f"a2a-{digest}"
    where = {"agent": agent["name"], "thread": message.get("contextId") or f"thr_{digest}"}
    if "contextId" in message:
        await _check_nothing_is_asked(session, where, id)
    input = _value(message["parts"], agent["input"]) if agent["takes_input"] else None
    return await session.call("runs.start", where, id=id, input=input)


async def _check_nothing_is_asked(session: Session, where: Json, id: str) -> None:
    """An answer that lacks its `taskId` would queue behind the very run that waits for it."""
    waiting = (await session.call("runs.list", where, status=Status.WAITING))["items"]
    asking = [each["id"] for each in waiting if tasks.questions(each, session.identity.caller)]
    if not asking:
        return
    try:
        await session.call("runs.get", id=id)  # a second copy of a message is never refused
    except RunNotFound:
        raise InvalidInput(
            f"Task {asking[0]} of this context needs input. Answer with that as the taskId, or cancel it."
        ) from None


async def answer(session: Session, run: Json, message: Json) -> str:
    """Give the message to the task as the answer to its question. Returns the question's id."""
    if message.get("contextId", run["thread"]) != run["thread"]:
        raise InvalidInput(f"Task {run['id']} is of another context. Give its own contextId, or none.")
    asked = {each["id"]: each for each in tasks.questions(run, session.identity.caller)}
    id = await replying.earlier_question(session, run["id"], message["messageId"])
    if id is None:
        chosen = _chosen(run, list(asked), message)
        id = await replying.first_question(session, run["id"], message["messageId"], chosen)
    if id in asked:  # or else it has been settled, most likely by the first copy
        value = _value(message["parts"], asked[id]["schema"])
        await session.call("requests.answer", id=id, value=value)
    return id


def _chosen(run: Json, asked: list[str], message: Json) -> str:
    """The open question that a new message is for."""
    if run["status"] in tasks.ENDED:
        raise UnsupportedOperationError(f"Task {run['id']} has ended. Leave the taskId out to begin another.")
    if not asked:
        raise UnsupportedOperationError(
            f"Task {run['id']} asks you nothing, so it takes no message. An approval is given outside A2A."
        )
    named = message.get("metadata", {}).get(IN_REPLY_TO, asked[0])
    if named not in asked:
        raise InvalidInput(f"The question that {IN_REPLY_TO} names is not open. Get the task again.")
    return str(named)


def _value(parts: list[Json], schema: Json | None) -> Any:
    """A message's parts as the gateway takes an input or an answer. `schema` says what is wanted."""
    if any("url" in each for each in parts):
        raise ContentTypeNotSupportedError("The gateway fetches no file. Send its bytes as a raw part.")
    if any(map(has_inexact_number, parts)):
        raise InvalidInput(f"A data part cannot hold {EXACT_BELOW:,} or more exactly. Send it as a string.")
    values = [long_numbers.unmarked(value_in(each, read_json)) for each in parts]
    takes_text = _takes_text(schema)
    if all(isinstance(each, str) for each in values):
        text = "\n".join(values)
        return text if takes_text else _parsed(text)
    is_attachment = isinstance(values[0], Image | File)
    if len(values) == 1 and not (takes_text and is_attachment):
        return plain(values[0]) if is_attachment else values[0]
    if not takes_text and not all(isinstance(each, str | Image | File) for each in values):
        raise InvalidInput("It takes one value, and would lose the rest. Send the data part by itself.")
    return [
        plain(each) if isinstance(each, str | Image | File) else json.dumps(each, ensure_ascii=False)
        for each in values
    ]


def _takes_text(schema: Json | None) -> bool:
    return not schema or any(each.get("type") == "string" for each in (schema, *schema.get("anyOf", ())))


def _parsed(text: str) -> Any:
    """Many clients send only text. Validation reads a number or a yes from that, but no object or array."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := read_json(text), dict | list):
            return value
    return text
