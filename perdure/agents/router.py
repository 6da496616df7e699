"""A model that chooses among models: by how hard the request looks, and by which of them is up."""

import re
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from perdure.agents.extensions import listed
from perdure.agents.values import resolved
from perdure.kernel.core.content import File, Image
from perdure.kernel.core.errors import ConfigError, ModelError
from perdure.kernel.llm.client import ForeignModel, LLMClient, LLMRequest, LLMResponse

Model = LLMClient | ForeignModel | str

OUTAGES = frozenset({"model_unavailable", "rate_limited", "quota_exhausted"})

_HARD = re.compile(
    r"\b(analy[sz]e|architect\w*|compare|debug|derive|design|diagnose|optimi[sz]e|plan|prove|refactor"
    r"|step by step|trade-?offs?|why)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True, slots=True)
class Score:
    """How hard a request looks, from 0, the simplest, to 1."""

    value: float
    reasons: Sequence[str] = ()


def complexity(request: LLMRequest) -> Score:
    """The default score: a few surface signs, not a measure of difficulty. Its words are English."""
    last = next((each for each in reversed(request.messages) if each.role == "user"), None)
    text, blocks = (last.text, last.blocks) if last else ("", ())
    # The beginning of a long request says enough. The weights are judgements, not measurements.
    words = len({each.lower() for each in _HARD.findall(text[:20_000])})
    signs = {
        "a long request": 0.2 * (len(text) > 500) + 0.3 * (len(text) > 2000),
        "code": 0.3 * ("```" in text or "Traceback" in text),
        "words that ask for reasoning": 0.25 * min(words, 3),
        "an image or file": 0.2 * any(isinstance(each, Image | File) for each in blocks),
        "many tools": 0.1 * (len(request.tools) > 10),
        "a long thread": 0.1 * (len(request.messages) > 30),
    }
    return Score(min(1, sum(signs.values())), [name for name, weight in signs.items() if weight])


class Router:
    """Sends each request to a model that suits it, and to another if that one is down.

    Args:
        tiers: Models by name, from the cheapest to the ablest, which share the range of scores equally.
            A list or a single model will do.
        score: A function of the `LLMRequest`, sync or async, that gives a `Score` or a number from 0 to 1.
        fallbacks: Tried in order when the tier's model is down, rate-limited or out of quota.
    """

    def __init__(
        self,
        tiers: Mapping[str, Model] | Sequence[Model] | Model,
        *,
        score: Callable[[LLMRequest], Score | float | Awaitable[Score | float]] = complexity,
        fallbacks: Iterable[Model] = (),
    ) -> None:
        if not isinstance(tiers, Mapping):
            models: Any = tiers if isinstance(tiers, list | tuple) else [tiers]
            tiers = {str(number): model for number, model in enumerate(models, 1)}
        self._tiers: dict[str, Any] = dict(tiers)
        self._fallbacks = listed(fallbacks, "The router", "fallbacks")
        self._score = score
        if not self._tiers or not callable(score):
            raise ConfigError("A router needs at least one tier, and a function as score=.")
        for model in self._members:
            if not is_model(model):
                raise ConfigError(
                    f'The router has the model {model!r}. Give "provider:name" or an LLMClient.'
                )

    @property
    def _members(self) -> list[Any]:
        return [*self._tiers.values(), *self._fallbacks]

    @property
    def context_window(self) -> int | None:
        """The smallest window of the router's models, so that any of them can take a thread over."""
        return min(
            filter(None, (getattr(each, "context_window", None) for each in self._members)), default=None
        )

    async def generate(self, request: LLMRequest, on_text: Callable[[str], None]) -> LLMResponse:
        """Ask the model of the request's tier, and then the fallbacks if that one has an outage.

        Raises `ModelError` if all are out, or at once for any other error of a model's.
        """
        # A tool loop stays with its model, whose cache and thinking no other could use.
        last = request.route or {}
        route = (
            {name: last[name] for name in ("tier", "score", "reasons")}
            if last.get("tier") in self._tiers
            else await self._choose(request)
        )
        candidates = list(enumerate([self._tiers[route["tier"]], *self._fallbacks]))
        candidates.sort(key=lambda each: each[0] != last.get("fallback", 0))
        failures: list[ModelError] = []
        for place, model in candidates:
            if _needs_client(model):
                raise ConfigError(f"The router's model {model} is one that only a runtime can resolve.")
            try:
                response: LLMResponse = await model.generate(replace(request, route=None), on_text)
            except (ModelError, ConnectionError, TimeoutError) as error:
                if not isinstance(error, ModelError):
                    error = ModelError(f"The model raised {error!r}", "model_unavailable", retryable=True)
                if error.code not in OUTAGES:
                    raise
                failures.append(error)
            else:
                outages = {"outages": [each.code for each in failures]} if failures else {}
                return replace(response, route={**route, "fallback": place, **outages})
        raise min(
            failures, key=lambda error: (not error.retryable, not error.reached, error.retry_after or 0)
        )

    async def _choose(self, request: LLMRequest) -> dict[str, Any]:
        score = await resolved(self._score(request))
        score = score if isinstance(score, Score) else Score(score)
        if not isinstance(score.value, int | float) or not 0 <= score.value <= 1:
            raise ModelError(f"The router's score is {score.value!r}. Return a number from 0 to 1.")
        names = list(self._tiers)
        tier = names[min(int(score.value * len(names)), len(names) - 1)]
        return {
            "tier": tier,
            "score": round(score.value, 4),
            "reasons": [str(each) for each in score.reasons],
        }


def is_model(model: Any) -> bool:
    if isinstance(model, type):  # a model's class has its methods too
        return False
    return ":" in model if isinstance(model, str) else hasattr(model, "generate") or _needs_client(model)


def _needs_client(model: Any) -> bool:
    return not hasattr(model, "generate") and isinstance(model, str | ForeignModel)


def members(model: Any) -> list[Any]:
    """The models that may answer for this one: itself, or all that a router leads to."""
    if isinstance(model, Router):
        return [member for each in model._members for member in members(each)]
    return [model]


def names_in(model: Any) -> list[str]:
    """The model names that must resolve for this one to work."""
    return [each for each in members(model) if isinstance(each, str)]


def with_members(model: Any, change: Callable[[Any], LLMClient]) -> LLMClient:
    """The model with what `change` makes of each of its `members` in that one's place."""
    if not isinstance(model, Router):
        return change(model)
    router = copy(model)
    router._tiers = {name: with_members(each, change) for name, each in model._tiers.items()}
    router._fallbacks = [with_members(each, change) for each in model._fallbacks]
    return router


def client_of(model: Any, resolve: Callable[[str | ForeignModel], LLMClient]) -> LLMClient:
    if isinstance(model, Router):
        return with_members(model, partial(client_of, resolve=resolve))
    return resolve(model) if _needs_client(model) else model
