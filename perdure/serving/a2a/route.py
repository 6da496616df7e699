"""`POST /a2a/{agent}`, and the agent's card."""

from importlib.util import find_spec

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from perdure.kernel.core.errors import ConfigError
from perdure.serving.a2a.card import card
from perdure.serving.gateway import Session
from perdure.serving.gateway.offers import offer
from perdure.serving.gateway.views import Json
from perdure.serving.http import wire
from perdure.serving.http.login import Login

CARD = "/.well-known/agent-card.json"

router = APIRouter(prefix="/a2a", tags=["a2a"])

_DESCRIPTION = {
    "requestBody": {
        "required": True,
        "description": "A JSON-RPC request of A2A 1.0.",
        "content": {"application/json": {"schema": {"type": "object"}}},
    }
}


@router.get("/{agent}" + CARD, summary="Get an agent's A2A card")
async def get_card(agent: str, request: Request) -> Response:
    _, offered = await _enter(request, agent)
    url = request.url.replace(path=request.url.path.removesuffix(CARD), query="")
    return wire.answer(card(offered, str(url)))


@router.post("/{agent}", summary="Call an agent over A2A", openapi_extra=_DESCRIPTION)
async def call_agent(agent: str, request: Request) -> Response:
    session, offered = await _enter(request, agent)
    from perdure.serving.a2a.endpoint import respond

    try:
        return await respond(request, session, offered)
    except ClientDisconnect:
        return Response(status_code=400)


async def _enter(request: Request, agent: str) -> tuple[Session, Json]:
    """The caller's session, and the agent as it is offered to them."""
    login: Login = request.app.state.login
    session = login.gateway.session(await login.identify(request), "a2a")
    if not (find_spec("a2a") and find_spec("sse_starlette")):
        raise ConfigError("A2A needs a2a-sdk. Install Perdure with its [a2a] extra.")
    return session, await offer(session, agent)
