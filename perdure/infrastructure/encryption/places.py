"""Where each kind of content is kept. A sealed value is bound to its place, so these never change."""

from perdure.infrastructure.encryption.cipher import Place


def event(run_id: str, seq: int, kind: str) -> Place:
    return "event", run_id, str(seq), kind


def reason(run_id: str) -> Place:
    return "reason", run_id


def tag() -> Place:
    """One place for all of a tenant's runs, so that equal metadata can be looked up."""
    return ("tag",)


def message(run_id: str, id: str, subject: str) -> Place:
    return "message", run_id, id, subject


def request(id: str) -> Place:
    return "request", id


def outcome(request_id: str) -> Place:
    return "outcome", request_id


def slip(shelf: str, key: str) -> Place:
    return "slip", shelf, key


def blob_key(run_id: str) -> Place:
    return "blob's key", run_id


def blob(run_id: str, key: str) -> Place:
    return "blob", run_id, key


def live_text(run_id: str) -> Place:
    return "live text", run_id


def title(agent: str, thread: str) -> Place:
    return "task", agent, thread


def name(scope: str) -> Place:
    """The place of the name at either end of an edge."""
    return "fact's name", scope


def relation(scope: str, subject: str, object: str) -> Place:
    return "fact", scope, subject, object


def passage_id(space: str) -> Place:
    """The place of a passage's id, which its vector shares."""
    return "passage's id", space


def text(space: str, id: str) -> Place:
    return "passage", space, id


def source(space: str) -> Place:
    return "passage's source", space


def version(space: str) -> Place:
    return "passage's version", space


def term(space: str) -> Place:
    return "search term", space


def metadata_key(space: str) -> Place:
    return "metadata key", space


def metadata_value(space: str, key: str) -> Place:
    return "metadata value", space, key
