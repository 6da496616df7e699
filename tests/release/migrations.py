"""The checksums of the migrations."""

import hashlib
from pathlib import Path

from perdure.infrastructure.storage.migrations import scripts

FILE = Path(__file__).with_name("migrations.txt")


def checksums():
    """One for each number, not each file: a file added under a released number would change it too."""
    return [
        f"{store} {number} {hashlib.sha256(script.encode()).hexdigest()}"
        for store in ("sqlite", "postgres")
        for number, script in enumerate(scripts(f"perdure.infrastructure.{store}"), 1)
    ]
