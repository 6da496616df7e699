"""`enqueue`, which starts a run through the caller's own connection, with no runtime."""

import inspect
from typing import Any, TypeVar, Unpack, overload

from perdure.fabric.commands.enqueue import Enqueued
from perdure.fabric.commands.starting import AgentRef
from perdure.infrastructure import telemetry
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.config.settings import load as load_settings
from perdure.infrastructure.serving_factory.parts import hash_chain
from perdure.infrastructure.wiring import encryption
from perdure.infrastructure.wiring.clock import SystemClock
from perdure.kernel.agent.protocol import TypedAgent
from perdure.kernel.agent.starting import StartOptions

In = TypeVar("In")


@overload
def enqueue(
    connection: Any,
    agent: TypedAgent[Any, In],
    input: In,
    *,
    tenant: str = "default",
    require_transaction: bool = True,
    **options: Unpack[StartOptions],
) -> Any: ...
@overload
def enqueue(
    connection: Any,
    agent: TypedAgent[Any, None],
    *,
    tenant: str = "default",
    require_transaction: bool = True,
    **options: Unpack[StartOptions],
) -> Any: ...
@overload
def enqueue(
    connection: Any,
    agent: str,
    input: Any = None,
    *,
    tenant: str = "default",
    require_transaction: bool = True,
    **options: Unpack[StartOptions],
) -> Any: ...
def enqueue(
    connection: Any,
    agent: AgentRef,
    input: Any = None,
    *,
    tenant: str = "default",
    require_transaction: bool = True,
    **options: Unpack[StartOptions],
) -> Any:
    """Start a run inside your own PostgreSQL transaction, so that a rollback starts nothing.

    Returns the run's id. Await it if the connection is async.

    Args:
        connection: A connection of psycopg, asyncpg or Django, or a Session or Connection of SQLAlchemy.
        require_transaction: With False, a connection in no transaction starts the run at once.
    """
    chosen = load_settings(has_database=True)
    return enqueue_under(chosen, connection, tenant, agent, input, require_transaction, options)


def enqueue_under(
    chosen: Settings,
    connection: Any,
    tenant: str,
    agent: AgentRef,
    input: Any,
    require_transaction: bool,
    options: StartOptions,
) -> Any:
    """`enqueue`, with the keys and limits of these settings."""
    from perdure.infrastructure.postgres import enqueue as driver

    codec = JsonCodec(chosen.max_value_bytes)
    new = Enqueued(
        codec, hash_chain(chosen), SystemClock().now(), tenant, agent, input, telemetry.current(), **options
    )
    if secrets := encryption.secrets_of(chosen):
        from perdure.infrastructure.encryption.enqueue import sealed_start

        exchange = sealed_start(secrets, codec, new.commit, new.blob)
    else:
        exchange = driver.plain_start(new.commit, new.blob)
    written = driver.write(connection, exchange, require_transaction)
    if not inspect.isawaitable(written):
        return new.run_id(written)

    async def run_id() -> str:
        return new.run_id(await written)

    return run_id()
