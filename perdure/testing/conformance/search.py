"""`Memory` and `VectorStore`. A backend that stocks neither skips these."""

import asyncio
import math
from dataclasses import replace

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.storage.search import Memory, Namespace, Passage, Vector, VectorStore
from perdure.testing.conformance.names import NAMES
from perdure.testing.conformance.stocked import stocked

HERE = Namespace("tenant", "space")
ELSEWHERE = Namespace("stranger", "space"), Namespace("tenant", "other")


def _passage(id: str, text: str, source: str = "", version: str = "", **metadata: str) -> Passage:
    return Passage(id, text, metadata, source, version, dict.fromkeys(text.split(), 1.0))


class SearchChecks:
    async def test_a_passage_is_kept_as_it_is_and_only_in_its_namespace(self, backend: Backend) -> None:
        memory = await stocked(backend, Memory)
        passages = [Passage(name, name, {name: name}, name, name, {name[:64]: 1}) for name in NAMES]
        await memory.put(HERE, passages)
        for space in ELSEWHERE:
            assert not await memory.get(space, NAMES) and not await memory.search(space, NAMES, 9, {})
            assert not await memory.sources(space) and not await memory.unembedded(space, "model", 9)
            await memory.delete(space, NAMES)
            await memory.replace(space, NAMES[0], [])
        for passage in passages:
            assert list(await memory.get(HERE, [passage.id, "absent"])) == [passage]
            found = await memory.search(HERE, [passage.id[:64]], 9, passage.metadata)
            assert [match.id for match in found] == [passage.id]

    async def test_more_and_rarer_terms_rank_higher_whatever_others_store(self, backend: Backend) -> None:
        memory = await stocked(backend, Memory)
        texts = {"d": "red", "c": "red", "b": "fox", "a": "red fox", "e": "none"}
        await memory.put(HERE, [_passage(id, text, kind=text, all="yes") for id, text in texts.items()])
        await memory.put(ELSEWHERE[0], [_passage(str(n), "fox") for n in range(9)])
        found = await memory.search(HERE, ["red", "fox", "absent"], 3, {})
        assert [match.id for match in found] == ["a", "b", "c"]
        assert math.isclose(found[0].score, 2 * (math.log(1 + 5 / 3) + math.log(1 + 5 / 2)))
        found = await memory.search(HERE, ["red", "fox"], 1, {"kind": "red", "all": "yes"})
        assert [match.id for match in found] == ["c"]

    async def test_a_source_is_replaced_whole_even_by_rivals(self, backend: Backend) -> None:
        memory = await stocked(backend, Memory)
        await memory.put(HERE, [_passage("old", "old", "file", "0"), _passage("kept", "old", "other", "0")])
        versions = [[_passage(v + n, "new", "file", v) for n in "ab"] for v in "123"]
        await asyncio.gather(*(memory.replace(HERE, "file", each) for each in versions))
        winner = (await memory.sources(HERE))["file"]
        assert sorted(await memory.ids(HERE, "file")) == [winner + "a", winner + "b"]
        assert [match.id for match in await memory.search(HERE, ["old"], 9, {})] == ["kept"]
        await memory.replace(HERE, "file", [])
        assert await memory.sources(HERE) == {"other": "0"}
        await memory.delete(HERE, ["kept", "absent"])
        assert not await memory.search(HERE, ["old", "new"], 9, {})

    async def test_a_mark_holds_for_one_model_and_one_text(self, backend: Backend) -> None:
        memory = await stocked(backend, Memory)
        a = _passage("a", "one")
        b = _passage("b", "two")
        await memory.put(HERE, [a, b])
        await memory.mark(HERE, [a, replace(b, text="earlier"), _passage("gone", "x")], "m")
        assert list(await memory.unembedded(HERE, "m", 9)) == [b]
        assert [len(await memory.unembedded(HERE, *ask)) for ask in [("a", 9), ("z", 9), ("a", 1)]] == [
            2,
            2,
            1,
        ]
        await memory.put(HERE, [_passage("a", "three")])
        assert len(await memory.unembedded(HERE, "m", 9)) == 2
        assert not await memory.search(HERE, ["one"], 9, {})

    async def test_vectors_are_found_by_cosine_in_one_namespace_and_model(self, backend: Backend) -> None:
        vectors = await stocked(backend, VectorStore)

        async def nearest(limit: int, **where: str) -> list[tuple[str, float]]:
            found = await vectors.search(HERE, "m", [2, 0], limit, where)
            return [(match.id, round(match.score, 2)) for match in found]

        for space in ELSEWHERE:
            await vectors.put(space, "m", [Vector("foreign", [1, 0])])
        await vectors.put(HERE, "other", [Vector("other model", [1, 0])])
        await vectors.put(HERE, "m", [Vector("longer", [1, 0, 0])])
        await vectors.put(
            HERE, "m", [Vector("a", [30, 40]), Vector("b", [0.4, 0.3]), Vector("c", [-1, 1e-60], {"k": "v"})]
        )
        await vectors.delete(ELSEWHERE[0], ["a"])
        assert await nearest(9) == [("b", 0.8), ("a", 0.6), ("c", -1)]
        assert await nearest(1) == [("b", 0.8)] and await nearest(1, k="v") == [("c", -1)]
        await vectors.put(HERE, "other", [Vector("b", [1, 0])])
        await vectors.delete(HERE, ["c", "absent"])
        assert await nearest(9) == [("a", 0.6)]
