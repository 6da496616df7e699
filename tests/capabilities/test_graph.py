import json
import secrets
from types import SimpleNamespace

import pytest

import perdure
from perdure import Caller, ConfigError
from perdure.capabilities import Graph
from perdure.infrastructure.postgres.age import AGEGraphStore
from perdure.kernel import GraphStore
from perdure.testing.conformance.graph import GraphStoreChecks
from tests.capabilities.obedient import obedient, order
from tests.encryption.conftest import ALICE, MARKER, NEW, OLD, Site
from tests.support import markers
from tests.support.age import AGE
from tests.support.services import new_database


def facts(*lines):
    return [dict(zip(("subject", "relation", "object"), line.split(), strict=True)) for line in lines]


async def around(rt, agent, name, depth=1, **options):
    return json.loads(await rt.run(agent, order("graph_neighbours", name=name, depth=depth), **options))


async def walk_and_retract(rt, agent):
    ring = facts("web calls api", "api calls db", "db feeds bi", "bi alerts web")
    await rt.run(agent, order("graph_add", facts=ring))
    assert await around(rt, agent, " web ") == {"facts": [ring[3], ring[0]], "more": False}
    assert (await around(rt, agent, "web", 4))["facts"] == [ring[3], ring[0], ring[1], ring[2]]
    await rt.run(agent, order("graph_add", facts=facts("web calls cdn"), retract=[ring[0], ring[3]]))
    assert (await around(rt, agent, "web", 4))["facts"] == facts("web calls cdn")


async def test_facts_are_walked_nearest_first_and_can_be_retracted(connect):
    async with connect(agent := obedient(Graph())) as rt:
        await walk_and_retract(rt, agent)


@pytest.mark.parametrize("shared", [None, "team"])
async def test_a_graph_is_the_callers_unless_shared_and_never_leaves_its_tenant(shared):
    agent, first = obedient(Graph(shared=shared)), Caller("first")
    async with perdure.connect("memory://", agents=[agent]) as rt:
        await rt.run(agent, order("graph_add", facts=facts("a to b")), caller=first)
        assert (await around(rt, agent, "a", caller=first))["facts"]
        assert bool((await around(rt, agent, "a", caller=Caller("second")))["facts"]) == bool(shared)
        assert not (await around(rt.tenant("other"), agent, "a", caller=first))["facts"]


async def test_a_large_answer_says_that_it_was_cut_and_a_bad_fact_stores_nothing():
    async with perdure.connect("memory://", agents=[agent := obedient(Graph())]) as rt:
        assert "control" in await rt.run(agent, order("graph_add", facts=facts("hub to a", "hub to \0")))
        assert not (await around(rt, agent, "hub"))["facts"]
        await rt.run(agent, order("graph_add", facts=facts(*(f"hub to {n}" for n in range(200)))))
        assert not (await around(rt, agent, "hub", 2))["more"]
        await rt.run(agent, order("graph_add", facts=facts("7 to far")))
        found = await around(rt, agent, "hub", 2)
        assert (len(found["facts"]), found["more"]) == (200, True)


@pytest.fixture(scope="module")
def age_url():
    with AGE() as server:
        yield server.url


@pytest.mark.slow
class TestAGE(GraphStoreChecks):
    @pytest.fixture
    async def backend(self, age_url):
        async with AGEGraphStore(age_url, graph=f"graph_{secrets.token_hex(4)}", pool_size=1) as store:
            yield SimpleNamespace(stores={GraphStore: lambda: store})
            store._pool._pool.terminate()  # PGlite does not answer a goodbye, so closing would wait it out

    async def test_an_agent_keeps_its_facts_there(self, age_url):
        store = AGEGraphStore(age_url, pool_size=1)
        agent = obedient(Graph(store=store))
        async with store, perdure.connect("memory://", agents=[agent]) as rt:
            await walk_and_retract(rt, agent)
        async with store, perdure.connect("memory://", agents=[agent]) as rt:
            assert (await around(rt, agent, "cdn"))["facts"] == facts("web calls cdn")

    async def test_facts_there_are_sealed_and_rekeyed(self, age_url, tmp_path):
        site = Site({"url": f"sqlite:///{tmp_path}/runs.db"}, tmp_path)
        async with AGEGraphStore(age_url, graph="sealed", pool_size=1) as graph:
            agents = markers.agents(graph=graph)

            async def leaks(marker):
                return markers.holding(await markers.tables(age_url), marker)

            async with site.connect(None, agents) as rt:
                await markers.plant(rt, MARKER, ALICE)
            await site.rekey(OLD)
            async with site.connect(OLD, agents) as rt:
                await markers.check_readable(rt, MARKER, ALICE)  # though `rekey` has not reached them
                await rt.run("marker_keeper", "qzsecondwordx")
            assert await leaks(MARKER) and await leaks("qzsecondwordx") == []

            done = await site.rekey(f"{NEW},{OLD}", age=(age_url, "sealed"))
            assert done["age"].sealed == 2 and await leaks(MARKER) == []
            async with site.connect(NEW, agents) as rt:
                await markers.check_readable(rt, MARKER, ALICE)

    async def test_forgetting_a_person_clears_their_facts_there(self, age_url):
        store, people = AGEGraphStore(age_url, pool_size=1), [perdure.Caller("ann"), perdure.Caller("bob")]
        agent = obedient(Graph(store=store))
        async with store, perdure.connect("memory://", agents=[agent]) as rt:
            for caller in people:
                await rt.run(agent, order("graph_add", facts=facts("me likes tea")), caller=caller)
            await rt.forget("ann")
            left = [await store.touching("default", f"caller/{each.id}", ["me"], 5) for each in people]
            assert [len(each) for each in left] == [0, 1]


async def test_a_server_without_age_and_a_bad_graph_name_are_explained(postgres_url):
    with pytest.raises(ConfigError, match="graph="):
        AGEGraphStore(postgres_url, graph="it's")
    async with new_database(postgres_url) as url:
        with pytest.raises(ConfigError, match="Install Apache AGE"):
            await AGEGraphStore(url).__aenter__()
