"""How well and how fast memories are found: python -m benchmarks.memories recall|speed"""

import argparse
import asyncio
import itertools
import random
import statistics
import time
import uuid
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import get_args
from urllib.parse import urlsplit

import numpy as np

from benchmarks import databases
from perdure.capabilities.search import Index, Mode
from perdure.infrastructure.providers.embedders import NamedEmbedders
from perdure.infrastructure.serving_factory import open_backend
from perdure.infrastructure.wiring.host import LazyHost
from perdure.kernel import Namespace, Passage

SPACE = Namespace("default", "memories")
QUERIES = 15
WORDS = [f"w{rank}" for rank in range(5000)]
ZIPF = list(itertools.accumulate(1 / (rank + 10) for rank in range(len(WORDS))))


async def recall() -> None:
    lines = Path(__file__).with_name("memories.txt").read_text("utf-8").splitlines()
    rows = [line.split(" | ") for line in lines if not line.startswith("#")]
    asked = [(str(n), query) for n, row in enumerate(rows) for query in row[1:]]
    async with open_backend("memory://") as backend:
        index = await Index.open(LazyHost(backend), await NamedEmbedders().named("local"))
        await index.put(SPACE, [Passage(str(n), row[0]) for n, row in enumerate(rows)])
        print(f"{len(rows)} memories, {len(asked)} queries")
        for mode in get_args(Mode):
            first = five = 0
            for wanted, query in asked:
                hits = await index.search(SPACE, query, 5, mode=mode, min_similarity=0.2)
                ids = [hit.passage.id for hit in hits]
                first, five = first + (wanted in ids[:1]), five + (wanted in ids)
            print(f"{mode:8} recall@5 {five / len(asked):.2f}  recall@1 {first / len(asked):.2f}")


class Synthetic:
    """384 numbers that vary in 16 directions, since real embeddings do not fill their space either."""

    model = "synthetic"
    _basis = np.random.default_rng(0).normal(size=(16, 384))

    async def embed(self, texts: Sequence[str]) -> list[list[float]]:
        points = [np.random.default_rng(zlib.crc32(text.encode())).normal(size=16) for text in texts]
        return np.einsum("ij,jk->ik", points, self._basis).tolist()


@asynccontextmanager
async def _database(kind: str) -> AsyncIterator[str]:
    if kind in ("memory", "sqlite"):
        with databases.fresh("sqlite", "") as path:
            yield "memory://" if kind == "memory" else f"sqlite:///{path}"
        return
    import asyncpg

    name, server, admin = f"benchmark_{uuid.uuid4().hex[:12]}", urlsplit(kind), await asyncpg.connect(kind)
    await admin.execute(f"CREATE DATABASE {name}")
    try:
        yield f"postgresql://{server.netloc}/{name}?{server.query}".removesuffix("?")
    finally:
        await admin.execute(f"DROP DATABASE {name} WITH (FORCE)")
        await admin.close()


@asynccontextmanager
async def _loading(url: str) -> AsyncIterator[None]:
    """Building an HNSW index at the end takes far less than adding to it row by row."""
    if not url.startswith("postgres"):
        yield
        return
    import asyncpg

    db = await asyncpg.connect(url)
    definition = await db.fetchval("SELECT pg_get_indexdef('perdure.vectors_hnsw_384'::regclass)")
    await db.execute("DROP INDEX perdure.vectors_hnsw_384")
    yield
    await db.execute("SET maintenance_work_mem = '400MB'; SET max_parallel_maintenance_workers = 0")
    await db.execute(definition)
    await db.execute("VACUUM ANALYZE")
    await db.close()


async def speed(kind: str, sizes: Sequence[int]) -> None:
    rng, stored = random.Random(0), 1

    def text(words: int) -> str:
        return " ".join(rng.choices(WORDS, cum_weights=ZIPF, k=words))

    async with _database(kind) as url, open_backend(url) as backend:
        index = await Index.open(LazyHost(backend), Synthetic())
        await index.put(SPACE, [Passage("0", text(10))])
        for size in sorted(sizes):
            async with _loading(url):
                while ids := range(stored, min(stored + 2000, size)):
                    await index.put(SPACE, [Passage(str(n), text(10)) for n in ids])
                    stored = ids.stop
            queries = [text(4) for _ in range(QUERIES)]
            for mode in get_args(Mode):
                times = []
                for query in queries:
                    began = time.perf_counter()
                    await index.search(SPACE, query, 5, mode=mode)
                    times.append((time.perf_counter() - began) * 1000)
                print(f"{size:>7,} {mode:8} median {statistics.median(times):.1f} ms", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recall", "speed"])
    parser.add_argument("--on", default="sqlite", help="memory, sqlite, or the URL of a PostgreSQL superuser")
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000])
    given = parser.parse_args()
    asyncio.run(recall() if given.what == "recall" else speed(given.on, given.sizes))
