"""The setting `limits`. An infinite limit is off."""

from math import inf
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field


def _whole(number: float) -> float:
    if number != inf and number % 1:
        raise ValueError("give a whole number, or inf for no limit")
    return number


def _qualified(name: str) -> str:
    provider, _, model = name.partition(":")
    if not (provider and model):
        raise ValueError('name the model as "provider:name"')
    return name


Count = Annotated[float, Field(ge=1), AfterValidator(_whole)]
Amount = Annotated[float, Field(ge=0)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    def given(self) -> dict[str, Any]:
        """The limits that were set explicitly. Only those override the layer beneath."""
        return {name: getattr(self, name) for name in self.model_fields_set}


class Traffic(_Table):
    """Limits on one source of work.

    Rates count starts, signals and publications. The others are lengths of queues.
    """

    caller_per_minute: Count = inf
    transport_per_minute: Count = inf
    tenant_per_minute: Count = inf
    runs_per_thread: Count = inf
    runs_per_tenant: Count = inf
    unread_per_run: Count = inf


NETWORK = Traffic(
    caller_per_minute=600,
    transport_per_minute=6000,
    tenant_per_minute=12_000,
    runs_per_thread=100,
    runs_per_tenant=1_000_000,
    unread_per_run=1000,
)
"""The defaults for work that comes through a gateway. The application's own calls have none.

A caller gets ten requests a second, which no person reaches. A transport has room for ten such callers, and a
tenant for two such transports. The queues are bounded so that a flood cannot fill the database.
"""


class TenantLimits(_Table):
    """One tenant's spending caps, and its traffic limits by where the work comes from."""

    cost_per_hour: Amount = inf
    cost_per_day: Amount = inf
    cost_per_month: Amount = inf
    tokens_per_hour: Amount = inf
    tokens_per_day: Amount = inf
    tokens_per_month: Amount = inf
    local: Traffic = Traffic()
    network: Traffic = Traffic()
    transports: dict[str, Traffic] = {}

    def traffic_given(self, transport: str | None) -> dict[str, Any]:
        if transport is None:
            return self.local.given()
        return self.network.given() | self.transports.get(transport, Traffic()).given()


class ModelLimits(_Table):
    """What all workers and tenants together may send to one model."""

    requests_per_minute: Count = inf
    tokens_per_minute: Count = inf


class Limits(TenantLimits):
    """The limits of every tenant. An entry in `tenants` overrides those that it sets."""

    tenants: dict[str, TenantLimits] = {}
    models: dict[Annotated[str, AfterValidator(_qualified)], ModelLimits] = {}

    def by_model(self) -> dict[str, dict[str, float]]:
        """The finite limits of each model that has any."""
        finite = {
            model: {name: limit for name, limit in limits if limit != inf}
            for model, limits in self.models.items()
        }
        return {model: limits for model, limits in finite.items() if limits}

    def _layers(self, tenant: str) -> list[TenantLimits]:
        return [self, self.tenants[tenant]] if tenant in self.tenants else [self]

    def traffic(self, tenant: str, transport: str | None) -> dict[str, float]:
        """The finite `Traffic` limits for work that comes by this transport. None means local code."""
        chosen = {} if transport is None else NETWORK.given()
        for layer in self._layers(tenant):
            chosen |= layer.traffic_given(transport)
        return {name: limit for name, limit in chosen.items() if limit != inf}

    def caps(self, tenant: str) -> dict[str, float]:
        """The spending caps that are on."""
        chosen = {name: value for layer in self._layers(tenant) for name, value in layer.given().items()}
        return {name: cap for name, cap in chosen.items() if "_per_" in name and cap != inf}
