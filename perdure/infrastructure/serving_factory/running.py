"""`run`, for a script that wants one result and has no event loop."""

from collections.abc import Iterable
from typing import Any, TypeVar, Unpack, overload

from perdure.fabric.interactive import check_may_block
from perdure.fabric.workers import interrupts
from perdure.infrastructure.backends import address
from perdure.infrastructure.config.settings import load as load_settings
from perdure.infrastructure.serving_factory.connecting import connect
from perdure.kernel.agent.protocol import AgentProtocol, TypedAgent
from perdure.kernel.agent.starting import StartOptions
from perdure.kernel.core.errors import RunPaused

In = TypeVar("In")
T = TypeVar("T")


@overload
def run(
    agent: TypedAgent[T, In],
    input: In,
    url: str | None = None,
    *,
    agents: Iterable[AgentProtocol[Any]] = (),
    deps: Any = None,
    **options: Unpack[StartOptions],
) -> T: ...
@overload
def run(
    agent: TypedAgent[T, None],
    input: None = None,
    url: str | None = None,
    *,
    agents: Iterable[AgentProtocol[Any]] = (),
    deps: Any = None,
    **options: Unpack[StartOptions],
) -> T: ...
def run(
    agent: AgentProtocol[T],
    input: Any = None,
    url: str | None = None,
    *,
    agents: Iterable[AgentProtocol[Any]] = (),
    deps: Any = None,
    **options: Unpack[StartOptions],
) -> T:
    """Run an agent to its end, from a script or a notebook. Raises `RunPaused` if a person is needed.

    `agents` are those that a workflow calls. Ctrl-C cancels the run, and then raises `KeyboardInterrupt`.
    """

    async def cancel_afresh(run_id: str) -> None:
        if address(load_settings(url=url).url).kind != "memory":
            async with connect(url, worker=False) as rt:
                await (await rt.get(run_id)).cancel(interrupts.REASON)

    script = interrupts.InterruptibleScript(cancel_afresh)

    async def main() -> T:
        async with connect(url, agents=[agent, *agents], worker="own", deps=deps) as rt:
            started, state = await script.follow(
                rt.start(agent, input, **options), lambda started: started.wait(ahead=True)
            )
            if not state.paused:
                return await started.result()
        behind = "" if state.id == started.id else f"Run {started.id} is queued behind run {state.id}. "
        needs = "; ".join(f"{each.kind} ({each.command})" for each in state.requests) or state.reason
        again = f"Then run it again with id={started.id!r}, or start a worker."
        if address(load_settings(url=url).url).kind == "memory":
            again = "It was in memory://, so it is lost now. A sqlite:// URL would have kept it."
        news = "needs a person" if state.requests else "is held up"
        raise RunPaused(f"{behind}Run {state.id} {news}: {needs}. {again}", state.id, state.requests)

    check_may_block("perdure.run")
    return script.execute(main())
