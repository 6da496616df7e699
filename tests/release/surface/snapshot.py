"""The checked-in part of the surface that is promised: JSON, with one entry on each line."""

import json
from pathlib import Path

from tests.release.surface import changelog, documented
from tests.release.surface.compare import breaks, unwritten

ROOT = Path(__file__).parents[3]
FILE = "tests/release/surface/snapshot.json"


def _pinned(root):
    return json.loads((root / FILE).read_text("utf-8"))


def _promised(current, root):
    """An entry stays promised when the docs stop showing it, because programs already follow them."""
    keys = documented.shown(current, documented.user_docs(root)) | _pinned(root).keys()
    return {key: facets for key, facets in current.items() if key in keys}


def _unannounced(current, root):
    named = changelog.named_breaks((root / "CHANGELOG.md").read_text("utf-8"))
    found = [each for each in breaks(_pinned(root), current) if each.partition(": ")[0] not in named]
    if not found:
        return None
    advice = (
        "Undo them, unless users gain by them. If they do, add a bullet under Unreleased in CHANGELOG.md "
        f"that ends: Upgrade: what to do. Breaks: `{found[0].partition(': ')[0]}`."
    )
    return "\n  ".join(["These changes break what the docs have shown:", *found]) + f"\n{advice}"


def check(current, root=ROOT):
    """What is wrong, or None."""
    if problem := _unannounced(current, root):
        return problem
    if found := unwritten(_pinned(root), _promised(current, root)):
        advice = "To pin them, run: python -m tests.release.surface --write"
        return "\n  ".join(["These changes are allowed, and not pinned yet:", *found]) + f"\n{advice}"
    return None


def write(current, root=ROOT):
    """Why it was not written, or None."""
    if problem := _unannounced(current, root):
        return problem
    promised = _promised(current, root)
    lines = [f"{json.dumps(key)}: {json.dumps(promised[key], sort_keys=True)}" for key in sorted(promised)]
    (root / FILE).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8", newline="\n")
    return None
