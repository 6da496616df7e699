"""The checked-in surface: JSON, with one entry on each line."""

import json
from pathlib import Path

from tests.release.surface.compare import breaks, unwritten

FILE = Path(__file__).with_name("snapshot.json")


def _pinned(file):
    return json.loads(file.read_text("utf-8"))


def _incompatibility(current, file):
    if found := breaks(_pinned(file), current):
        advice = "Keep what was released, and add beside it. See docs/compatibility.md."
        return "\n  ".join(["These changes break the public API:", *found]) + f"\n{advice}"
    return None


def check(current, file=FILE):
    """What is wrong, or None."""
    if problem := _incompatibility(current, file):
        return problem
    if found := unwritten(_pinned(file), current):
        advice = "If they are to be public for good, run: python -m tests.release.surface --write"
        return "\n  ".join(["These changes are compatible, and not pinned yet:", *found]) + f"\n{advice}"
    return None


def write(current, file=FILE):
    """Why it was not written, or None."""
    if file.exists() and (problem := _incompatibility(current, file)):
        return problem
    lines = [f"{json.dumps(key)}: {json.dumps(current[key], sort_keys=True)}" for key in sorted(current)]
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8", newline="\n")
    return None
