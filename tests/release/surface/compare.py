"""Which differences between two surfaces would break somebody.

A key is words, and the entry with one word fewer is its owner.
"""

import math

ANY = "Any"


def _within(some, others):
    return ANY in others or set(some) <= set(others)


def bound(value, exclusive):
    return {"exclusive": value} if exclusive else value


def _reach(limit, direction):
    """It is greater for a bound that lets more through."""
    if limit is None:
        return math.inf, True
    return (direction * limit["exclusive"], False) if isinstance(limit, dict) else (direction * limit, True)


# Whether a facet may go from `old` to `new`, where None is its absence. Any other may only be gained.
_ALLOWED = {
    "required": lambda old, new: not new,
    "has": lambda old, new: set(old or ()) <= set(new or ()),
    "takes": lambda old, new: _within(old or [ANY], new or [ANY]),
    "gives": lambda old, new: _within(new or [ANY], old or [ANY]),
    "least": lambda old, new: _reach(new, -1) >= _reach(old, -1),
    "most": lambda old, new: _reach(new, 1) >= _reach(old, 1),
    "rules": lambda old, new: set(new or ()) <= set(old or ()),
}


def owner_of(key):
    return key.rpartition(" ")[0]


def _worded(value):
    return "absent" if value is None else value


def _successor(key, pinned, current):
    """What is given only by position may change its name."""
    if key in current:
        return key
    ways = pinned[key].get("has", [])
    if len(ways) == 1 and ways[0].startswith("position "):
        for other, facets in current.items():
            if owner_of(other) == owner_of(key) and other not in pinned and ways[0] in facets.get("has", ()):
                return other
    return None


def breaks(pinned, current):
    """A sentence for each incompatible change."""
    successors = {key: _successor(key, pinned, current) for key in pinned}
    found = []
    for key, successor in successors.items():
        if successor is None:
            if successors.get(owner_of(key), "no owner"):
                found.append(f"{key}: it was removed")
            continue
        for facet in sorted({*pinned[key], *current[successor]}):
            old, new = pinned[key].get(facet), current[successor].get(facet)
            if old != new and not _ALLOWED.get(facet, lambda old, new: old is None)(old, new):
                found.append(f"{key}: `{facet}` was {_worded(old)}, and is now {_worded(new)}")
    for key in sorted(current.keys() - successors.values()):
        if current[key].get("required") and owner_of(key) in pinned:
            found.append(f"{key}: it is new and required")
    return found


def unwritten(pinned, current):
    """The keys that differ in any way."""
    return sorted(key for key in {*pinned, *current} if pinned.get(key) != current.get(key))
