"""Times and calls as a run's `reason` gives them."""

from datetime import UTC, datetime

from perdure.fabric.storage.store import Data


def moment(when: float) -> str:
    return datetime.fromtimestamp(when, UTC).isoformat(timespec="seconds")


def describe_call(name: str, arguments: Data) -> str:
    text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{name}({text if len(text) <= 300 else text[:300] + '...'})"
