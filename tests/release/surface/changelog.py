"""The breaks that CHANGELOG.md announces for the next release."""

import re


def named_breaks(changelog):
    """The keys after `Breaks:` in each bullet of the Unreleased section that also has an upgrade step."""
    unreleased = re.search(r"^## Unreleased\n(.*?)(?=^## |\Z)", changelog, re.DOTALL | re.MULTILINE)
    keys = set()
    for bullet in re.findall(r"^- .*(?:\n +\S.*)*", unreleased[1] if unreleased else "", re.MULTILINE):
        before, _, after = " ".join(bullet.split()).partition("Breaks:")
        if re.search(r"Upgrade: \S", before):
            keys.update(re.findall(r"`([^`]+)`", after))
    return keys
