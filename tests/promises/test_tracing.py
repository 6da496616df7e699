"""A trace crosses the database."""

import pytest

from tests.governance.test_telemetry import OBSERVED, receiver  # noqa: F401


@pytest.mark.parametrize("durable_kind", ["postgres"], indirect=True)
def test_an_enqueued_run_joins_its_callers_trace(receiver, url):  # noqa: F811
    body = f"""
    db = await asyncpg.connect({url!r})
    with trace.get_tracer("app").start_as_current_span("request"):
        id = await perdure.enqueue(db, clerk, "x", require_transaction=False)
    await (await rt.get(id)).result()
    """
    receiver.script(body, OBSERVED + "import asyncpg", "agents=[clerk]", PERDURE_URL=url)
    assert receiver.edges()["request", "invoke_agent clerk"] == 1
