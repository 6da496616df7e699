"""`/metrics`, which is the method `metrics.get` as Prometheus text."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response

from perdure.serving.gateway.views import Json
from perdure.serving.http import wire
from perdure.serving.http.login import session_for

MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})

router = APIRouter()


@router.get("/metrics", include_in_schema=False)
async def scrape(request: Request) -> Response:
    try:
        found = await (await session_for(request)).call("metrics.get")
    except Exception as error:
        return wire.failure(error)
    text = "".join(f"{line}\n" for metric in found["items"] for line in _lines(metric))
    return Response(text, headers=wire.SAFE_HEADERS, media_type=MEDIA_TYPE)


def _lines(metric: Json) -> Iterator[str]:
    yield f"# HELP {metric['name']} {metric['help']}"
    yield f"# TYPE {metric['name']} {metric['type']}"
    for sample in metric["samples"]:
        labels = ",".join(f'{name}="{text.translate(_ESCAPES)}"' for name, text in sample["labels"].items())
        yield sample["name"] + (f"{{{labels}}}" if labels else "") + f" {sample['value']}"
