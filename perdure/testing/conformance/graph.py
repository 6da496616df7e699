"""`GraphStore`."""

from perdure.kernel.runtime.backend import Backend
from perdure.kernel.storage.graph import Edge, GraphStore
from perdure.testing.conformance.names import NAMES
from perdure.testing.conformance.stocked import stocked

PLACE = "tenant", "scope"
AB = Edge("a", "to", "b")
BC = Edge("b", "to", "c")
CC = Edge("c", "to", "c")


class GraphStoreChecks:
    async def test_an_edge_is_found_once_from_either_end(self, backend: Backend) -> None:
        graph = await stocked(backend, GraphStore)
        for edges in ([], [AB, BC, CC, AB], [BC, CC]):
            await graph.add(*PLACE, edges)
        for names, found in [("", []), ("a", [AB]), ("b", [AB, BC]), ("c", [BC, CC]), ("abc", [AB, BC, CC])]:
            assert sorted(await graph.touching(*PLACE, list(names), 10)) == found
        assert len(set(await graph.touching(*PLACE, list("abc"), 2))) == 2

    async def test_an_edge_belongs_to_one_scope_of_one_tenant(self, backend: Backend) -> None:
        graph = await stocked(backend, GraphStore)
        await graph.add(*PLACE, [AB])
        for place in [("stranger", "scope"), ("tenant", "other")]:
            assert not await graph.touching(*place, ["a", "b"], 10)
            await graph.remove(*place, [AB])
        assert list(await graph.touching(*PLACE, ["a"], 10)) == [AB]

    async def test_removing_an_edge_leaves_the_others_between_its_ends(self, backend: Backend) -> None:
        graph = await stocked(backend, GraphStore)
        others = [Edge("a", "with", "b"), Edge("b", "to", "a")]
        await graph.add(*PLACE, [AB, BC, CC, *others])
        for _ in range(2):
            await graph.remove(*PLACE, [AB, BC, CC])
            assert sorted(await graph.touching(*PLACE, list("abc"), 10)) == others

    async def test_the_names_of_an_edge_stay_text(self, backend: Backend) -> None:
        graph = await stocked(backend, GraphStore)
        edges = [
            Edge(name, name, "hub") for name in [*NAMES, "$$) AS (x agtype); --", "'}) DELETE n //", "$1"]
        ]
        await graph.add(*PLACE, edges)
        assert sorted(await graph.touching(*PLACE, ["hub"], 100)) == sorted(edges)
        for edge in edges:
            assert list(await graph.touching(*PLACE, [edge.subject], 100)) == [edge]
