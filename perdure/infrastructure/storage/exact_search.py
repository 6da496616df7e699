"""Exact search by cosine, for the backends that have no vector index."""

from collections.abc import Sequence

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.storage.search import Match

try:
    import numpy as np
except ImportError:
    raise ConfigError(
        "Vector search needs the package numpy. Install Perdure with its [vectors] extra."
    ) from None


def packed(values: Sequence[float]) -> bytes:
    """A vector as 32-bit floats, scaled to length 1 so that a dot product is the cosine."""
    vector = np.asarray(values, "<f4")
    return np.asarray(vector / (np.linalg.norm(vector) or 1), "<f4").tobytes()


def nearest(query: bytes, rows: Sequence[tuple[str, bytes]], limit: int) -> list[Match]:
    """The `limit` rows most like the query, best first. A row is an id and a `packed` vector."""
    target = np.frombuffer(query, "<f4")
    matrix = np.frombuffer(b"".join(data for _, data in rows), "<f4").reshape(len(rows), len(target))
    scores = np.einsum("ij,j->i", matrix, target)  # `@` would start a thread on every core
    return [Match(rows[at][0], float(scores[at])) for at in np.argsort(-scores, kind="stable")[:limit]]
