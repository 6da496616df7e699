"""A throw-away database for each sample."""

import subprocess
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks import peers

# It runs among the peers, who have a driver whichever extras the project has.
_EXECUTE = """
import sys, psycopg
try:
    with psycopg.connect(input(), autocommit=True, connect_timeout=10) as db:
        db.execute(sys.argv[1])
except psycopg.Error as error:
    sys.exit(str(error))
"""


def _execute(url: str, statement: str) -> None:
    done = subprocess.run(
        [peers.python(), "-c", _EXECUTE, statement], input=url, text=True, capture_output=True
    )
    if done.returncode:
        raise SystemExit(
            f"{done.stderr.strip()}\nGive --postgres the URL of a role that may create databases."
        )


@contextmanager
def fresh(backend: str, postgres: str) -> Iterator[str]:
    """A PostgreSQL URL, or the path of a file."""
    if backend != "postgres":
        # Not the system's temporary folder: that is often in memory, where a sync costs nothing.
        with tempfile.TemporaryDirectory(prefix=".sample-", dir=Path(__file__).parent) as folder:
            yield str(Path(folder, "sample.db"))
        return
    name, server = f"benchmark_{uuid.uuid4().hex[:12]}", urlsplit(postgres)
    _execute(postgres, f"CREATE DATABASE {name}")
    try:
        yield f"postgresql://{server.netloc}/{name}?{server.query}".removesuffix("?")
    finally:
        _execute(postgres, f"DROP DATABASE {name} WITH (FORCE)")
