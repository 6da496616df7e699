"""How much a run may spend, and how often it tries again."""

import math
from dataclasses import dataclass

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.options import Duration, seconds, whole

DEFAULT_STEPS = 50


@dataclass(frozen=True, slots=True, kw_only=True)
class Budget:
    """`steps` bounds one run's model calls. A field left out is inherited."""

    steps: int | None = None

    def __post_init__(self) -> None:
        if self.steps is not None:
            whole(self.steps, "Budget(steps=)", 1, 10**9, ConfigError)


@dataclass(frozen=True, slots=True)
class Retry:
    """Up to `attempts` tries in all. The pause starts at `initial` and grows by `factor` to `max`."""

    attempts: int = 3
    initial: Duration = 1
    factor: float = 2
    max: Duration = 60

    def __post_init__(self) -> None:
        whole(self.attempts, "Retry(attempts=)", 1, 10**6, ConfigError)
        seconds(self.initial, "Retry(initial=)", ConfigError)
        seconds(self.max, "Retry(max=)", ConfigError)
        if not 1 <= self.factor < math.inf:
            raise ConfigError(f"Retry(factor=) is {self.factor!r}. Give a number that is at least 1.")

    def pause(self, failures: int) -> float:
        """The seconds to wait after that many failures."""
        growth = math.exp(min((failures - 1) * math.log(self.factor), 50))
        return round(min(seconds(self.initial, "initial") * growth, seconds(self.max, "max")), 6)
