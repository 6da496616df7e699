"""How much a run may spend, and how often it tries again."""

import math
from dataclasses import dataclass, field

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import Duration, seconds, whole

DEFAULT_STEPS = 50
"""Model calls in one run: enough for long tasks, and it ends a model that loops before much is spent."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """What a run may spend. A field that is left out is inherited.

    Attributes:
        steps: The model calls of one run. The other fields bound the run together with its children.
        tokens: Input and output tokens.
        cost: In US dollars.
        seconds: Working time, which leaves out the time for which a run is parked.
        children: The runs that may be started beneath it.
    """

    steps: int | None = None
    tokens: int | None = None
    cost: float | None = None
    seconds: Duration | None = None
    children: int | None = None

    def __post_init__(self) -> None:
        for name, low in (("steps", 1), ("tokens", 0), ("children", 0)):
            if (value := getattr(self, name)) is not None:
                whole(value, f"Budget({name}=)", low, 10**15, ConfigError)
        if self.seconds is not None:
            object.__setattr__(self, "seconds", seconds(self.seconds, "Budget(seconds=)", ConfigError))
        if self.cost is not None:
            if isinstance(self.cost, bool | str) or not (
                hasattr(self.cost, "__float__") and 0 <= float(self.cost) < math.inf
            ):
                raise ConfigError(f"Budget(cost=) is {self.cost!r}. Give a number of US dollars.")
            object.__setattr__(self, "cost", float(self.cost))


@dataclass(frozen=True, slots=True)
class Retry:
    """Up to `attempts` tries in all. The pause starts at `initial` and grows by `factor` to `max`.

    Without `attempts`, a model's outage is waited out: 429s for an hour, and other failures for ten minutes.
    """

    attempts: int | None = None
    initial: Duration = 1
    factor: float = 2
    max: Duration = 60

    def __post_init__(self) -> None:
        if self.attempts is not None:
            whole(self.attempts, "Retry(attempts=)", 1, 10**6, ConfigError)
        seconds(self.initial, "Retry(initial=)", ConfigError)
        seconds(self.max, "Retry(max=)", ConfigError)
        if not 1 <= self.factor < math.inf:
            raise ConfigError(f"Retry(factor=) is {self.factor!r}. Give a number that is at least 1.")

    def pause(self, failures: int) -> float:
        """The seconds to wait after that many failures."""
        # The exponent is capped so that it cannot overflow. By then the pause has long reached `max`.
        growth = math.exp(min((failures - 1) * math.log(self.factor), 50))
        return round(min(seconds(self.initial, "initial") * growth, seconds(self.max, "max")), 6)


@dataclass(frozen=True, slots=True)
class Supervision:
    """A failed run is resumed `restarts` times before anybody is told. `backoff` gives only the pauses."""

    restarts: int = 0
    backoff: Retry = field(default_factory=Retry)

    def __post_init__(self) -> None:
        whole(self.restarts, "Supervision(restarts=)", 0, 10**6, ConfigError)
        if not isinstance(self.backoff, Retry):
            raise ConfigError(f"Supervision(backoff=) is {self.backoff!r}. Give a Retry(...).")


@dataclass(frozen=True, slots=True, kw_only=True)
class ContextLimits:
    """How a model's window is shared out, in tokens.

    `window` overrides the model's own. A small window lowers the other two.
    """

    window: int | None = None
    result: int = 30_000
    """The most that is shown of one tool result. The default holds a long source file."""
    blocks: int = 8000
    """The most context that augments may add to a run. The default holds a few dozen passages."""

    def __post_init__(self) -> None:
        for name in ("result", "blocks") if self.window is None else ("window", "result", "blocks"):
            whole(getattr(self, name), f"ContextLimits({name}=)", 100, 10**9, ConfigError)
