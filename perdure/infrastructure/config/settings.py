"""Settings, from the first of: arguments, the environment, `.env`, a profile, `perdure.toml`."""

import json
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, SecretStr

from perdure.infrastructure.config.limits import Limits
from perdure.infrastructure.config.webhook import Webhook
from perdure.kernel.core.options import MAX_SECONDS, typed_seconds

Seconds = Annotated[
    float,
    BeforeValidator(lambda value: value.total_seconds() if isinstance(value, timedelta) else value),
    Field(ge=0, le=86_400),  # a lease, poll or drain of over a day is surely a mistake of units
]


SHORTEST_BARE_AGE = 86_400
"""A number with no unit is seconds. Below a day, it was almost surely meant as days or hours."""


def _age(value: Any) -> Any:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, bool):  # pydantic would read true as one second, and everything would be erased
        raise ValueError("give a duration, such as 30d")
    if isinstance(value, str) and (seconds := typed_seconds(value)):
        return seconds
    try:
        seconds = float(value)
    except (TypeError, ValueError):
        # pydantic would ask for a number, and "30 days" would be corrected to 30, which is seconds.
        raise ValueError("give a number above 0 and one of s, m, h, d or w, such as 30d") from None
    if 0 < seconds < SHORTEST_BARE_AGE:
        raise ValueError(
            f"a bare {seconds:g} would mean seconds, and erase nearly everything. "
            f'Add one of s, m, h, d or w, as in "{seconds:g}d" for days'
        )
    return seconds


Age = Annotated[
    float,
    BeforeValidator(_age),
    Field(gt=0, le=MAX_SECONDS),
    # A `Settings` is dumped and validated again, and its "90s" must not come back as a bare 90.
    PlainSerializer(lambda seconds: timedelta(seconds=seconds)),
]

DEFAULT_URL = "sqlite:///.perdure/perdure.db"


class Settings(BaseModel):
    """A runtime's settings. Each can also be given as `PERDURE_<NAME>`, or as a key of `perdure.toml`."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    url: str = Field(DEFAULT_URL, repr=False)
    redis: str | None = Field(None, repr=False)
    migrate: bool = True
    """Whether connecting brings the schema up to date."""
    pool_size: int = Field(10, ge=1, le=1000)
    """The most PostgreSQL connections for the runtime, and as many again for tools' transactions."""
    concurrency: int = Field(100, ge=1, le=100_000)
    """The runs that one worker executes at once. Parked runs do not count."""
    tool_threads: int | None = Field(None, ge=1, le=100_000)
    """The sync tools that one worker runs at once. By default 200, or `concurrency` if that is more."""
    lease: Seconds = Field(8, ge=0.1)
    """How long a silent worker keeps its runs."""
    poll: Seconds = Field(0.25, ge=0.001)
    """How often the database is asked for changes that no hint announced."""
    drain: Seconds = 30
    """How long a stopping worker waits for effects in flight."""
    keep_parked: Seconds = 5
    """How long a parked run stays in memory. With 0, every wait ends in a replay."""
    stuck_after: Seconds = Field(60, gt=0)
    """A worker whose event loop is stuck for this long stops renewing its leases."""
    trace_content: bool = False
    """Whether spans hold messages, and tools' arguments and results."""
    max_depth: int = Field(20, ge=0, le=1000)
    """How many levels of children a run may have beneath it."""
    max_value_bytes: int = Field(32 * 2**20, ge=2**16, le=2**29)
    """The largest input, result or reply, once encoded."""
    limits: Annotated[
        Limits, BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)
    ] = Limits()
    """Rates, queues and spending caps. The environment gives them as JSON."""
    artifacts: Path | None = None
    """A folder for the blobs that tools keep. Without one they go in the database."""
    retention: Age | None = None
    """Workers prune every tenant's threads that have been idle for this long, such as 30d."""
    webhook: Webhook | None = None
    """Workers post each request, each root that fails and each run that blocks to its `url`."""
    audit_key: SecretStr | None = None
    """The secret that keys the chain of events. Earlier ones follow it, after commas."""
    encryption_key: SecretStr | None = None
    """The secret that seals all content. The one that it replaces follows it, after a comma."""

    def variables(self) -> list[tuple[str, str]]:
        """The name and value of each setting that is text, so that secrets among them can be redacted."""
        return list(_texts("", self.model_dump()))


def _texts(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, SecretStr):
        yield "secret", value.get_secret_value()
    elif isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _texts(f"{name}_{key}", each)


def load(
    given: Settings | Mapping[str, Any] | None = None, *, has_database: bool = False, **arguments: Any
) -> Settings:
    """Merge arguments, the environment and files into `Settings`. Raises `ConfigError`.

    An argument that is None was not given. `has_database` says that the caller needs no URL.
    """
    # pydantic-settings is slow to import, and a process that only defines agents never needs it.
    from perdure.infrastructure.config.sources import resolved

    if isinstance(given, Settings):
        given = given.model_dump(exclude_unset=True)
    passed = {name: value for name, value in arguments.items() if value is not None}
    return resolved(Settings, {**(given or {}), **passed}, has_database)
