"""What a call cost."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields

from perdure.kernel.core.errors import ConfigError
from perdure.kernel.core.usage import Usage


@dataclass(frozen=True, slots=True)
class Price:
    """US dollars for a million tokens. A cache price that is left out is the input price."""

    input: float
    output: float
    cache_read: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        for name in (member.name for member in fields(self)):
            value = getattr(self, name)
            if value is None and name.startswith("cache"):
                continue
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ConfigError(
                    f"Price({name}=) is {value!r}. Give dollars for a million tokens, from 0 up."
                )

    @property
    def free(self) -> bool:
        return not (self.input or self.output or self.cache_read or self.cache_write)

    def of(self, usage: Usage) -> float:
        uncached = max(0, usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens)
        return (
            uncached * self.input
            + usage.output_tokens * self.output
            + usage.cache_read_tokens * (self.input if self.cache_read is None else self.cache_read)
            + usage.cache_write_tokens * (self.input if self.cache_write is None else self.cache_write)
        ) / 1_000_000


@dataclass(frozen=True, slots=True)
class Bill:
    """What a provider reports of a call. `units` and `context` go by genai-prices' names."""

    usage: Usage
    units: Mapping[str, int | None] = field(default_factory=dict)
    context: Mapping[str, str | None] = field(default_factory=dict)
    cost: float | None = None
    """In US dollars, if the provider says what it charged."""


def listed_cost(bill: Bill, model: str, seller: Mapping[str, str]) -> float | None:
    """The cost by genai-prices' list, or None. `seller` holds its `provider_id` or `provider_api_url`."""
    import genai_prices

    usage = bill.usage
    # It raises ValueError for counts that contradict each other, which some servers send.
    with suppress(LookupError, ValueError):
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
            **{unit: count for unit, count in bill.units.items() if count},
        )
        context = {key: value for key, value in bill.context.items() if value}
        price = genai_prices.calc_price(counts, model, price_context=context, **seller)  # type: ignore[call-overload]
        return float(price.total_price)
    return None


def listed_window(model: str, seller: Mapping[str, str]) -> int | None:
    from genai_prices.data_snapshot import get_snapshot

    with suppress(LookupError):
        where = seller.get("provider_id"), seller.get("provider_api_url")
        return get_snapshot().find_provider_model(model, None, *where)[1].context_window
    return None


def load_prices() -> None:
    """Load the price list by making a first look-up. That is too slow for an event loop, so use a thread."""
    listed_cost(Bill(Usage()), "", {"provider_id": "openai"})
