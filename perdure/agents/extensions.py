"""Policies, middleware and augments: checking them, and the augments' lives."""

import asyncio
import logging
import traceback
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from perdure.agents.policies import block_tools, cap_calls
from perdure.agents.redaction import redacted
from perdure.agents.values import resolved
from perdure.kernel.agent.extensions import Augment, Extensions, Health, Middleware
from perdure.kernel.agent.protocol import AgentProtocol
from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.host import Host

HEALTH_TIMEOUT = 5
"""Seconds. A health check must answer before the probe that asked for it gives up."""
STOP_TIMEOUT = 30
"""Seconds for an augment to close its connections. One that hangs must not keep a worker from exiting."""

_HOOKS = ("model", "tool", "on_start", "on_end")

logger = logging.getLogger("perdure")


def listed(items: Any, what: str, option: str) -> list[Any]:
    """An option's items as a list. A bare string is refused, as it would pass for a list of letters."""
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise ConfigError(f"{what} has {items!r} as {option}=. Put it in a list.")
    return list(items)


def collect(what: str, policy: Any, middleware: Any, augments: Any) -> Extensions:
    """Check an agent's policies, middleware and augments, and add those that the augments bring."""
    augments = [_checked(each, Augment, what) for each in listed(augments, what, "augments")]
    policies = [policy] if callable(policy) else listed(policy, what, "policy")
    policies += [each for augment in augments for each in augment.policies]
    if odd := [each for each in policies if not callable(each)]:
        raise ConfigError(f"{what} has {odd[0]!r} as a policy. Give a function of an Action.")
    if uncalled := [each for each in policies if each is block_tools or each is cap_calls]:
        name = uncalled[0].__name__
        raise ConfigError(f"{what} has {name} itself as a policy. Call it to make one: {name}(...).")
    layers = [*listed(middleware, what, "middleware"), *(each for one in augments for each in one.middleware)]
    return Extensions(policies, [_checked(each, Middleware, what) for each in layers], augments)


def _checked(given: Any, kind: Any, what: str) -> Any:
    if isinstance(given, list):  # as from MCP.from_file
        raise ConfigError(f"{what} was given a list inside a list. Put a * before the inner one.")
    if kind not in type(given).__mro__:
        raise ConfigError(
            f"{what} was given {given!r}. Give an instance of a subclass of perdure.{kind.__name__}."
        )
    # A guard that is misnamed would silently guard nothing.
    if kind is Augment and hasattr(given, "policy") and not given.policies:
        raise ConfigError(f"The augment {given.name} has `policy`. Name it `policies`, and give a list.")
    if kind is Middleware and not any(having(hook, Middleware, [given]) for hook in _HOOKS):
        raise ConfigError(
            f"The middleware {type(given).__name__} does nothing. Give it one of: {', '.join(_HOOKS)}."
        )
    return given


def having(member: str, base: Any, candidates: Iterable[Any]) -> list[Any]:
    """The candidates that override `member` of `base`. The others need not be called."""
    default = getattr(base, member)
    return [each for each in candidates if getattr(getattr(each, member), "__func__", None) is not default]


def augments_of(shared: Extensions, agents: Iterable[AgentProtocol[Any]]) -> list[Augment]:
    """The augments of a runtime and of its agents, each once."""
    every = [shared, *(agent.profile.extensions for agent in agents)]
    return list({id(each): each for extensions in every for each in extensions.augments}.values())


@asynccontextmanager
async def running(
    augments: Sequence[Augment], host: Host | None, text: Callable[[BaseException], str]
) -> AsyncIterator[None]:
    """Start the augments in order, and stop in reverse those that have started. `text` redacts an error.

    Without a `host` they are not prepared, which is when they write to stores.
    """

    async def stop(augment: Augment) -> None:
        try:
            async with asyncio.timeout(STOP_TIMEOUT):
                await resolved(augment.stop())
        except Exception as error:
            logger.error(
                "The augment %s failed to stop: %s: %s", augment.name, type(error).__name__, text(error)
            )

    async with AsyncExitStack() as stack:
        for augment in augments:
            try:
                await resolved(augment.start())
                stack.push_async_callback(stop, augment)
                if host is not None:
                    await resolved(augment.prepare(host))
            except Exception as error:
                kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
                # Python prints a cause whole, so one with a secret in it is left off.
                trace = "".join(traceback.format_exception(error))
                cause = error if redacted(trace) == trace else None
                raise ConfigError(
                    f"The augment {augment.name} failed to start. {kind}{text(error)}"
                ) from cause
        yield


async def health(
    augments: Sequence[Augment], text: Callable[[BaseException | str], str]
) -> dict[str, Health]:
    async def ask(augment: Augment) -> Health:
        try:
            async with asyncio.timeout(HEALTH_TIMEOUT):
                answer = await resolved(augment.health())
        except Exception as error:
            return Health(False, f"{type(error).__name__}: {text(error)}")
        if not isinstance(answer, Health):
            return Health(answer is not False)
        return Health(answer.ok, answer.detail and text(answer.detail))

    report: dict[str, Health] = {}
    for augment, answer in zip(augments, await asyncio.gather(*map(ask, augments)), strict=True):
        report[f"{augment.name} {len(report) + 1}" if augment.name in report else augment.name] = answer
    return report
