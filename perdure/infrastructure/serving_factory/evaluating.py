"""`evaluate`, whose runtimes live in memory and answer tools from recordings."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from perdure.agents import extensions
from perdure.agents.redaction import Redactor
from perdure.agents.registry import registered
from perdure.agents.router import Model, is_model, names_in
from perdure.agents.slots import SlotPool
from perdure.fabric.evaluation import evaluator
from perdure.fabric.evaluation.report import Report
from perdure.fabric.limits.quotas import Quotas
from perdure.fabric.recordings.answers import RecordedAnswers
from perdure.fabric.runtime import Runtime
from perdure.fabric.services import Services
from perdure.infrastructure import backends
from perdure.infrastructure.codec import JsonCodec
from perdure.infrastructure.config import env_file
from perdure.infrastructure.config.settings import Settings
from perdure.infrastructure.config.settings import load as load_settings
from perdure.infrastructure.serving_factory.connecting import App
from perdure.infrastructure.serving_factory.parts import model_resolver, open_store, working
from perdure.infrastructure.wiring.host import LazyHost
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import Duration, seconds, whole
from perdure.kernel.runtime.backend import Clock
from perdure.kernel.storage.blobs import BlobStore


async def evaluate(
    agent: AgentProtocol[Any] | App,
    recordings: evaluator.Recordings,
    check: evaluator.Check | None = None,
    *,
    app: App | None = None,
    model: Model | None = None,
    timeout: Duration = 300,
    concurrency: int = 4,
) -> Report:
    """Run today's code on recorded cases. Tools are answered from the recordings, and none is called.

    Args:
        agent: Runs every case. Given an `App`, each case goes to the agent that it was recorded with.
        recordings: `Recording`s, files, or folders of files.
        check: Judges each `Case`, by raising or by returning False. Without it, no case may differ.
        app: Gives the agents that a workflow calls, the policies, middleware and augments, and `redact`.
        model: Takes the place of every agent's own.
        timeout: The longest that one case may take.
        concurrency: The cases that run at once.
    """
    if not (check is None or callable(check)) or not (model is None or is_model(model)):
        raise ConfigError('check= takes a function of a case, and model= takes "provider:name" or a client.')
    code = app or (agent if isinstance(agent, App) else App())
    registry = registered([*([] if isinstance(agent, App) else [agent]), *code.agents], complete=True)
    cases = [
        (each, each.agent if isinstance(agent, App) else agent.name) for each in evaluator.loaded(recordings)
    ]
    if stray := next((each for each, name in cases if name not in registry), None):
        raise ConfigError(
            f"The recording {stray.name} is of the agent {stray.agent}, and this code has only: "
            f"{', '.join(registry) or 'none'}. Name the agent that is to run it."
        )
    given = load_settings(has_database=True)
    # Only these settings apply. The others lead outside, as a folder of artifacts or a webhook does.
    kept = given.model_dump(include={"max_depth", "max_value_bytes"})
    chosen = Settings.model_validate({"url": "memory://", "drain": 0, **kept})
    redactor = Redactor([*env_file.Environment().variables(), *given.variables()], code.redact)
    shared = extensions.collect("The App", code.policy, code.middleware, code.augments)
    async with AsyncExitStack() as stack:
        stack.enter_context(redactor.in_use())
        resolve_model = model_resolver(stack)
        runners = [registry[name] for name in dict.fromkeys(name for _, name in cases)]
        for name in names_in(model) if model else [name for each in runners for name in each.profile.models]:
            resolve_model(name)

        @asynccontextmanager
        async def open_runtime(answers: RecordedAnswers, clock: Clock) -> AsyncIterator[Runtime]:
            async with backends.opened(chosen) as backend, open_store(backend, chosen, clock) as store:
                services = Services(
                    host=LazyHost(backend, {Clock: lambda: clock, BlobStore: lambda: backend.blobs}),
                    store=store,
                    quotas=Quotas(store, chosen.limits, []),
                    agents=registry,
                    named_agents=registry,
                    resolve_model=resolve_model,
                    max_depth=chosen.max_depth,
                    extensions=shared,
                    tool_threads=SlotPool(1),
                    tool_connections=SlotPool(1),
                    recorded=answers,
                    redactor=redactor,
                )
                async with working(services, chosen, own_only=False, on_trouble=None) as worker:
                    yield Runtime(services, worker)

        evaluation = evaluator.Evaluator(
            cases=cases,
            check=check,
            model=model,
            timeout=seconds(timeout, "timeout"),
            concurrency=whole(concurrency, "concurrency", 1, 100),
            codec=JsonCodec(chosen.max_value_bytes),
            redactor=redactor,
            open_runtime=open_runtime,
        )
        # An MCP server must list its tools, so augments are started, once for all the cases.
        augments = extensions.augments_of(shared, registry.values())
        with evaluator.evaluating():
            await stack.enter_async_context(extensions.running(augments, None, redactor.redact))
        return await evaluation.run()
