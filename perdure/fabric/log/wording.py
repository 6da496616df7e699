"""Times and calls as a run's `reason` gives them."""

from datetime import UTC, datetime

from perdure.fabric.storage.store import Data

MODEL_RETRY = "a timer, to call the model again"
"""How the reason begins while a run waits out an outage."""

MAX_ARGUMENTS = 300
"""The characters of a call's arguments that are shown: enough for a person to tell which call it is."""


def moment(when: float) -> str:
    return datetime.fromtimestamp(when, UTC).isoformat(timespec="seconds")


def describe_call(name: str, arguments: Data) -> str:
    text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{name}({text if len(text) <= MAX_ARGUMENTS else text[:MAX_ARGUMENTS] + '...'})"
