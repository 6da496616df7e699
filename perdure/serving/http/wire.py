"""JSON as it comes from a network, and as it goes back."""

import json
import math
from collections.abc import Mapping
from typing import Any, NoReturn

from starlette.responses import Response

from perdure.agents.arriving import read_json
from perdure.kernel.core.errors import InvalidInput
from perdure.serving.gateway.errors import described

MAX_BODY = 16 * 2**20
"""The largest request in bytes: room for a few photos in base64."""
MAX_NESTING = 64
"""The deepest JSON: more than real data has, and far below Python's limit on recursion."""

SAFE_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def parsed(text: bytes | str) -> Any:
    too_deep = InvalidInput(f"The JSON is nested more than {MAX_NESTING} deep. Flatten it.")
    try:
        value = read_json(text, parse_constant=_no_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError:
        raise InvalidInput("That is not JSON. Send one JSON object, in UTF-8.") from None
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inner = (each for held in level for each in (held.values() if isinstance(held, dict) else held))
        if not (level := [each for each in inner if isinstance(each, dict | list)]):
            return value
    raise too_deep


def _no_constant(name: str) -> NoReturn:
    raise ValueError(name)


def written(value: Any) -> str:
    """JSON as ASCII on one line, which carries even a lone surrogate."""
    return json.dumps(value, separators=(",", ":"))


def answer(value: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(written(value), status, {**SAFE_HEADERS, **(headers or {})}, "application/json")


def failure(error: Exception) -> Response:
    return problem_response(*described(error))


def problem_response(status: int, problem: Mapping[str, Any]) -> Response:
    headers = {"www-authenticate": "Bearer"} if status == 401 else {}
    if "retry_after" in problem:
        headers["retry-after"] = str(math.ceil(problem["retry_after"]))
    return answer({"error": problem}, status, headers)
