"""`POST /v1/agui/{agent}`."""

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from perdure.infrastructure.serving_factory import need
from perdure.serving.gateway.views import Json
from perdure.serving.http import sse, wire
from perdure.serving.http.login import session_for
from perdure.serving.http.routes import PREFIX

router = APIRouter(prefix=PREFIX, tags=["agui"])

_DESCRIPTION = {
    "requestBody": {
        "required": True,
        "description": "AG-UI's RunAgentInput.",
        "content": {"application/json": {"schema": {"type": "object"}}},
    }
}


@router.post(
    "/agui/{agent}",
    summary="Run an agent for an AG-UI client",
    response_class=Response,
    responses={200: {"description": "AG-UI's events.", "content": {"text/event-stream": {}}}},
    openapi_extra=_DESCRIPTION,
)
async def run_agent(agent: str, request: Request) -> Response:
    session = await session_for(request)
    need("agui", "AG-UI")
    from perdure.serving.agui.exchange import Exchange

    try:
        body = wire.parsed(await request.body())
    except ClientDisconnect:
        return Response(status_code=400)
    return _Frames(Exchange(session, agent, body).events(), session.identity)


class _Frames(sse.EventStream):
    def frame(self, event: Json) -> str:
        return f"data: {wire.written(event)}\n\n"

    def last_frame(self, problem: Json) -> str:
        return self.frame({"type": "RUN_ERROR", "message": problem["message"], "code": problem["code"]})
