"""`Gateway`, which says who a caller is, and gives them a session."""

from collections.abc import Iterable

from perdure.fabric.internals import AgentRef, Origin, RuntimeInternals, agent_name
from perdure.fabric.runtime import Runtime
from perdure.kernel.core.errors import ConfigError
from perdure.serving.gateway.access import Allowlist, CallerScope
from perdure.serving.gateway.aliases import Aliases
from perdure.serving.gateway.session import Session
from perdure.serving.gateway.streams import Streams
from perdure.serving.gateway.tokens import Identity, Tokens, Verifier, Visitor


class Gateway:
    """Authenticates callers, and gives each a `Session`.

    A gateway stores nothing outside the database, so any replica serves any run.

    Args:
        owner_token: A token for the default tenant's owner, which is not stored.
        owner_all_tenants: Whether `owner_token` may also act as the owner of any other tenant.
        agents: Those that callers may start, as far as their trust reaches. By default, the ones that were
            given to `connect`, without those that they call. The default tenant's owner may start any.
        signals: The names of those that users may send to their own runs. By default none, as a workflow
            may take a signal for proof.
    """

    def __init__(
        self,
        rt: Runtime,
        *,
        owner_token: str | None = None,
        owner_all_tenants: bool = False,
        agents: Iterable[AgentRef] | None = None,
        signals: Iterable[str] = (),
    ) -> None:
        for option, given in {"agents": agents, "signals": signals}.items():
            if isinstance(given, str):
                raise ConfigError(f"Gateway({option}=) is one string. Give a list, such as [{given!r}].")
        self._rt = rt
        self._aliases = Aliases(rt)
        self._verifier = Verifier(rt, owner_token, owner_all_tenants)
        offered = RuntimeInternals(rt).named_agents if agents is None else set(map(agent_name, agents))
        self._allowlist = Allowlist(offered, set(signals))
        self._streams = Streams(self._verifier)

    @property
    def tokens(self) -> Tokens:
        """What `perdure token` does, for every tenant."""
        return Tokens(self._rt)

    async def authenticate(self, token: str | None) -> Identity:
        """The tenant and caller that a token stands for.

        Raises `Unauthenticated` if it is missing, wrong, expired or revoked.
        """
        return await self._verifier.identify(token)

    def session(self, identity: Identity, transport: str) -> Session:
        """A session in which `identity` can call the gateway's methods, under its access rules.

        `transport`, such as "http", chooses the limits.
        """
        return self._session(identity, transport, Origin(token=identity.token_id or ""), self._allowlist)

    def _channel_session(self, identity: Identity, transport: str, origin: Origin, agent: str) -> Session:
        """A channel offers the one agent that was named to it."""
        return self._session(identity, transport, origin, self._allowlist._replace(agents={agent}))

    def _session(self, identity: Identity, transport: str, origin: Origin, allowlist: Allowlist) -> Session:
        internals = RuntimeInternals(self._rt.tenant(identity.tenant).via(transport))
        rt = internals.with_origin(origin, is_visitor=isinstance(identity, Visitor))
        return Session(CallerScope(rt, identity, allowlist, self._aliases), self._streams)

    def close(self) -> None:
        """End the open streams with `Unavailable`, so that their readers go to another replica."""
        self._streams.close()
