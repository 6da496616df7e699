"""With 100,000 parked runs in the table, the queries that matter read a few rows, through their indexes."""

from datetime import UTC, datetime

import pytest

import perdure
from perdure.fabric.internals import RuntimeInternals
from perdure.fabric.storage.tags import tags_of
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.postgres import commit_encoding
from perdure.infrastructure.postgres.database import Pool
from perdure.infrastructure.postgres.readers import HISTORY, PostgresSupervisor
from perdure.kernel import Commit, Entry, Fence, NewRun, Status, Transition
from perdure.kernel.runtime.records import FORMAT
from tests.engine.test_threads import parrot
from tests.support.waiting import eventually

PARKED = """
    INSERT INTO perdure.runs (tenant, id, agent, thread, lineage, format, priority,
        created_at, updated_at, status, turn, admitted, wake_at, caller)
    SELECT 'default', n::text, 'parrot', n::text, ARRAY[n::text], 1, 0,
        n, n, 'waiting', 1, true, CASE WHEN n % 2 = 0 THEN 4e9 END, 'owner'
    FROM generate_series(1, 100000) n;
    INSERT INTO perdure.events
    SELECT 'default', n::text, 1, 'run.started', 0, '{}', true, '' FROM generate_series(1, 100000) n;
"""
COUNTS = """SELECT relname, pg_stat_get_xact_numscans(oid), pg_stat_get_xact_tuples_returned(oid)
    FROM pg_class WHERE relnamespace = 'perdure'::regnamespace"""


async def reads(sql, statement, *arguments):
    """The tables and indexes that a statement scans, in functions too, with the rows of each."""
    async with sql.transaction():
        before = {name: (scans, rows) for name, scans, rows in await sql.fetch(COUNTS)}
        found = await sql.fetch(statement, *arguments)
        after = await sql.fetch(COUNTS)
    return found, {name: rows - before[name][1] for name, scans, rows in after if scans > before[name][0]}


@pytest.mark.slow
async def test_claims_and_history_use_their_indexes(url, sql):
    claim = f"SELECT (run).id FROM perdure.claim('w', '{{parrot}}', '{{NULL}}', 10, 2e9, '', {FORMAT}, NULL)"
    async with perdure.connect(url, agents=[parrot]) as rt:
        for text in "abc":
            await rt.run(parrot, text, thread="t")
    for _ in range(10):  # so that this connection's plans are made for tables that are nearly empty
        await sql.fetch(claim)
        await sql.fetch(HISTORY, "default", "parrot", "t", 2**62, 0, 200)
    await sql.execute(PARKED)

    for analyzed in (False, True):
        if analyzed:
            await sql.execute("ANALYZE")
        async with perdure.connect(url, worker=False) as client:
            run = await client.start("parrot", "hi")
        found, scanned = await reads(sql, claim)
        assert [row["id"] for row in found] == [run.id]
        assert scanned.keys() == {"runs_timed", "runs_ready", "runs_pkey"} and sum(scanned.values()) < 30
        found, scanned = await reads(sql, HISTORY, "default", "parrot", "t", 2**62, 0, 200)
        assert len(found) == 6
        assert scanned.keys() == {"runs_by_turn", "events_pkey"} and sum(scanned.values()) < 30


@pytest.mark.slow
async def test_a_crowd_is_started_claimed_and_ended_without_reading_the_parked(url, sql):
    async def crowd(name, size):
        ids = [f"{name}{n}" for n in range(size)]
        first, last = Entry(1, "k", 1, b""), Entry(2, "k", 1, b"")
        starts = [
            Commit(
                id=id, tenant="default", run_id=id, at=1, start=(NewRun((id,), "a", id, first, fresh=True),)
            )
            for id in ids
        ]
        done = Transition(Status.COMPLETED)
        ends = [
            Commit(
                id=id, tenant="default", run_id=id, at=1, fence=Fence(1, 1), mail=0, events=(last,), next=done
            )
            for id in ids
        ]
        claim = (
            f"SELECT 'applied' FROM perdure.claim('w', '{{a}}', '{{NULL}}', {size}, 2, '', {FORMAT}, NULL)"
        )
        rows = 0
        for statement in (
            [commit_encoding.COMMIT, *commit_encoding.arguments(starts)],
            [claim],
            [commit_encoding.COMMIT, *commit_encoding.arguments(ends)],
        ):
            found, scanned = await reads(sql, *statement)
            assert [row[0] for row in found] == ["applied"] * size
            rows += sum(scanned.values())
        return rows

    async with perdure.connect(url, agents=[parrot]) as rt:
        await rt.run(parrot, "a", thread="t")
    await sql.execute("ALTER TABLE perdure.runs SET (autovacuum_enabled = off); ANALYZE perdure.runs")
    await crowd("early", 2)
    await sql.execute(PARKED)
    assert await crowd("late", 20) < 20 * 25


@pytest.mark.slow
async def test_a_users_runs_and_threads_are_found_by_their_prefix(url, sql):
    class Watched:
        async def rows(self, statement, *arguments):
            found, self.scanned = await reads(sql, statement, *arguments)
            return found

    async with perdure.connect(url, agents=[parrot]) as rt:
        for id, thread in [("a", "@alice~t"), ("b", "@alice~u"), ("c", "@alice~t"), ("d", "@bob~t")]:
            await rt.run(parrot, "hi", id=id, thread=thread)
    await sql.execute(PARKED)
    pool = Watched()
    for analyzed in (False, True):
        if analyzed:
            await sql.execute("ANALYZE")
        for filters, ids in [({}, "cba"), ({"latest": True}, "cb"), ({"after": "c"}, "ba")]:
            found = await PostgresSupervisor(pool).find("default", prefix="@alice~", limit=101, **filters)
            assert "".join(run.id for run in found) == ids
            assert "runs_by_thread" in pool.scanned and sum(pool.scanned.values()) < 30, (analyzed, filters)
        # An owner's page has no prefix, and asks of each run whether its thread has a later one.
        assert len(await PostgresSupervisor(pool).find("default", prefix="", latest=True, limit=10)) == 10
        assert "runs_by_thread" in pool.scanned and sum(pool.scanned.values()) < 60, analyzed


@pytest.mark.slow
async def test_a_whole_run_reads_a_few_rows_however_many_are_parked(url, sql):
    async def rows_read():
        others = """SELECT count(*) = 1 FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type = 'client backend'"""
        await eventually(lambda: sql.fetchval(others))  # a connection reports its counts as it ends
        await sql.execute("SELECT pg_stat_force_next_flush()")
        return await sql.fetchval(
            """SELECT (SELECT sum(seq_tup_read) FROM pg_stat_user_tables WHERE relname IN ('runs', 'events'))
                + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes)"""
        )

    async with perdure.connect(url, agents=[parrot]) as rt:
        for _ in range(10):
            await rt.run(parrot, "warm", thread="t")
        await sql.execute(PARKED)
        run = await rt.start(parrot, "hi", thread="t")
        await run.wait()
        await rt.runs(limit=5)
        await rt.requests()
        assert await rt.delete(parrot, "t") == 11
    assert await rows_read() < 20_000


@pytest.mark.slow
async def test_erasing_reads_each_of_its_rows_a_few_times_and_no_others(url, sql):
    tree = """
        INSERT INTO perdure.runs (tenant, id, agent, thread, lineage, format, priority,
            created_at, updated_at, status, turn)
        SELECT 'default', '{0}' || n, 'a', CASE WHEN n <= {1} THEN '{0}' ELSE '{0} > ' || n END,
            CASE WHEN n <= {1} THEN ARRAY['{0}' || n] ELSE ARRAY['{0}1', '{0}' || n] END,
            2, 0, n, n, 'completed', n
        FROM generate_series(1, 2 * {1}) n;
        CREATE TEMP TABLE {0} AS SELECT * FROM perdure.runs WHERE id LIKE '{0}%';
        INSERT INTO perdure.requests SELECT tenant, id, lineage, 'question', NULL, 0, '', '' FROM {0};
        INSERT INTO perdure.inbox SELECT tenant, agent, thread, id, id, 'signal:go', NULL, 0, 1 FROM {0};
        INSERT INTO perdure.tasks SELECT tenant, agent, thread, turn, id, '', '', 'todo' FROM {0};
        INSERT INTO perdure.run_links SELECT tenant, id, 'person', 'ann' FROM {0};
    """
    async with perdure.connect(url, worker=False):
        pass
    for name in ("early", "other", "late", "analyzed"):
        await sql.execute(tree.format(name, 2 if name == "early" else 200))
        if name == "analyzed":
            await sql.execute("ANALYZE")
        if name != "other":
            [(erased,)], scanned = await reads(
                sql, "SELECT perdure.erase('default', 'a', $1, NULL, 9999)", name
            )
            assert len(erased) == (4 if name == "early" else 400)
            assert sum(scanned.values()) < 15 * len(erased), (name, scanned)


RUNS = """
    INSERT INTO perdure.runs (tenant, id, agent, thread, lineage, format, priority,
        created_at, updated_at, status, turn, admitted, rank, wake_at, caller)
    SELECT 'default', id, '{agent}', {thread}, {lineage}, 2, 0,
        n, n, '{status}', {turn}, true, {rank}, {wake_at}, 'owner'
    FROM generate_series({first}, {last}) n, concat('order-', to_char(n, 'FM0000000')) id;
"""


def runs(
    first, last, status, agent="job", thread="id", lineage="ARRAY[id]", turn=1, rank="NULL", wake_at="NULL"
):
    """SQL that adds runs whose ids are in the order of their rows, which makes the primary key look cheap."""
    return RUNS.format(**locals())


LOOKUPS = [
    {},
    {"statuses": {Status.FAILED}},
    {"statuses": {Status.BLOCKED, Status.RUNNING}},
    {"statuses": {Status.WAITING}},
    {"statuses": {Status.COMPLETED}, "after": "order-0006500"},
    {"agent": "rare"},
    {"agent": "job"},
    {"agent": "job", "statuses": {Status.COMPLETED}},
    {"agent": "chat", "statuses": {Status.WAITING}},
    {"agent": "chat", "thread": "long"},
    {"agent": "chat", "thread": "long", "statuses": {Status.QUEUED, Status.WAITING}},
    {"thread": "order-0000007"},
    {"thread": "order-0004007"},
    {"prefix": "order-000000", "latest": True},
]


@pytest.mark.slow
@pytest.mark.parametrize("analysed", ["never", "one run", "a backlog", "a long thread", "everything"])
async def test_claims_and_look_ups_read_a_few_rows_whatever_the_statistics(url, sql, analysed):
    class Counted:
        async def rows(self, statement, *arguments):
            found, scanned = await reads(sql, statement, *arguments)
            assert sum(scanned.values()) < most, (statement, arguments, scanned)
            return found

    async def look_up():
        for filters in LOOKUPS:
            await PostgresSupervisor(pool).find("default", limit=5, **filters)
        await PostgresSupervisor(pool).beneath("default", ("order-0000001",), 5)
        await pool.rows(HISTORY, "default", "chat", "long", 2**62, 0, 5)
        for function in ("last_turn", "first_unfinished", "trees"):
            await pool.rows(f"SELECT perdure.{function}('default', 'job', 'order-0000007')")
        await pool.rows("SELECT perdure.first_unfinished('default', 'chat', 'long')")
        claim = f"SELECT FROM perdure.claim('w', '{{idle,job}}', '{{3,NULL}}', 3, 2e9, '', {FORMAT}, NULL)"
        return len(await pool.rows(claim))

    stages = {
        "one run": runs(1, 1, "waiting", "rare"),
        "a backlog": runs(2, 2000, "queued", rank="n"),
        "a long thread": runs(6001, 8000, "completed", "chat", "'long'", turn="n")
        + """INSERT INTO perdure.events
        SELECT tenant, id, 1, 'run.started', 0, '{}', true, '' FROM perdure.runs;""",
        "everything": runs(2001, 4000, "waiting", wake_at="4e9")
        + runs(4001, 6000, "waiting", lineage="ARRAY['order-0002001', id]"),
    }
    async with perdure.connect(url, worker=False):
        await sql.execute("ALTER TABLE perdure.runs SET (autovacuum_enabled = off)")
    pool, most = Counted(), 60
    if analysed == "never":
        await look_up()
    for stage, statement in stages.items():
        await sql.execute(statement)
        if stage == analysed:
            await sql.execute("VACUUM ANALYZE")
            await look_up()  # which makes this connection's plans
    assert await look_up() == 3


async def test_waking_a_backlog_reads_no_more_than_it_wakes(url, sql):
    async with perdure.connect(url, worker=False):
        pass
    await sql.execute(runs(1, 10_000, "waiting", wake_at="n") + "ANALYZE")
    await sql.execute("UPDATE perdure.runs SET tenant = 'quiet' WHERE id > 'order-0005000'")
    claim = f"SELECT (run).tenant FROM perdure.claim('w', '{{job}}', '{{NULL}}', 2, 5001, '', {FORMAT}, NULL)"
    found, scanned = await reads(sql, claim)
    assert [row[0] for row in found] == ["default", "quiet"]
    assert sum(scanned.values()) < 5 * 500, scanned


async def test_listing_the_tenants_reads_one_run_of_each(url, sql):
    listing = "SELECT * FROM perdure.tenants('', 1000)"
    async with perdure.connect(url, worker=False) as rt:
        await rt.tenant("acme").start("parrot", "hi")
    await sql.execute("ALTER TABLE perdure.runs SET (autovacuum_enabled = off); ANALYZE perdure.runs")
    for _ in range(10):  # so that this connection's plan is made for a table of one run
        await sql.fetch(listing)
    await sql.execute(PARKED.replace("100000", "1000"))
    found, scanned = await reads(sql, listing)
    assert [row[0] for row in found] == ["acme", "default"]
    assert sum(scanned.values()) < 10


TAGGED = """
    INSERT INTO perdure.run_links
    SELECT tenant, id, 'tag', tag, created_at FROM perdure.runs, unnest(ARRAY['{common}', md5(id)]) tag
    WHERE id LIKE 'order-%' ON CONFLICT DO NOTHING;
"""


@pytest.mark.slow
@pytest.mark.parametrize("analysed", ["one run", "each size"])
async def test_a_search_reads_no_more_among_ten_times_the_runs(url, sql, analysed, monkeypatch):
    """With 1,000 runs and then 10,000, which all share one entry of metadata with the one that is wanted."""

    async def counted(self, statement, *arguments):
        found, scanned = await reads(sql, statement, *arguments)
        counts[-1] += sum(scanned.values())
        return found

    searches = [
        {"metadata": {"claim": 7}},
        {"metadata": {"line": "car"}},
        {"metadata": {"line": "car", "claim": 7}, "agent": "job"},
        {"metadata": {"line": "car"}, "caller": "ann"},
        {"code": "error", "since": datetime.fromtimestamp(0, UTC)},
        {"until": datetime.fromtimestamp(200, UTC), "status": "failed"},
        {"parent": "order-0000001"},
        {"roots": True},
    ]
    [common] = tags_of({"line": "car"}, JsonCodec(1000))
    counts = []
    async with perdure.connect(url, worker=False) as rt:
        await rt.start("job", id="wanted", caller=perdure.Caller("ann"), metadata={"line": "car", "claim": 7})
        await sql.execute("""ALTER TABLE perdure.runs SET (autovacuum_enabled = off);
            ALTER TABLE perdure.runs ALTER code SET DEFAULT 'error';
            ALTER TABLE perdure.run_links SET (autovacuum_enabled = off); ANALYZE""")
        children = runs(501, 1000, "failed", lineage="ARRAY['order-0000001', id]")
        more = runs(1001, 10_000, "failed", lineage="ARRAY['order-0000002', id]")
        for statement in (runs(1, 500, "failed") + children, more):
            await sql.execute(statement + TAGGED.format(common=common))
            await sql.execute("VACUUM ANALYZE" if analysed == "each size" else "SELECT")
            with monkeypatch.context() as patch:
                patch.setattr(Pool, "rows", counted)
                for filters in searches:
                    counts.append(0)
                    assert await RuntimeInternals(rt).find(filters, None, None, 10), filters
    small, large = counts[: len(searches)], counts[len(searches) :]
    assert all(0 < many <= few + 20 < 500 for few, many in zip(small, large, strict=True)), counts


@pytest.mark.slow
async def test_a_scrape_reads_no_run_that_waits_and_stops_at_its_limit(url, sql):
    scrape = "SELECT its_status, runs, perdure.oldest_request() FROM perdure.headcounts('', 'z', 50)"
    async with perdure.connect(url, agents=[parrot]) as rt:
        await rt.run(parrot, "a", thread="t")
    await sql.execute("ANALYZE")
    await sql.fetch(scrape)  # so that this connection's plans are made for tables that are nearly empty
    await sql.execute(runs(1, 2000, "waiting") + runs(2001, 4000, "completed") + runs(4001, 5000, "blocked"))
    await sql.execute(runs(5001, 6000, "queued", rank="n") + runs(6001, 6005, "running"))
    await sql.execute(
        "INSERT INTO perdure.requests SELECT tenant, id, lineage, 'question', NULL, 7, '' FROM perdure.runs"
    )
    for _ in ("as planned", "analysed"):
        found, scanned = await reads(sql, scrape)
        assert list(map(tuple, found)) == [("queued", 50, 7), ("running", 5, 7), ("blocked", 50, 7)]
        assert sum(scanned.values()) < 150, scanned
        await sql.execute("ANALYZE")
