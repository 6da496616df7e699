"""The console: static files, which call the HTTP API from the browser."""

from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

_STATIC = Path(__file__).with_name("static")
# Not `mimetypes`, whose answer for .js depends on the machine, while a browser loads only one as a module.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def console_routes() -> list[Route]:
    """The page at `/`, and its files under `/console/`. They hold no data, so they need no token."""
    files = {each.relative_to(_STATIC).as_posix(): each for each in _STATIC.rglob("*")}

    async def serve(request: Request) -> Response:
        file = files.get(request.path_params.get("name", "index.html"))
        if file is None or file.suffix not in _TYPES:
            raise HTTPException(404)
        return FileResponse(file, media_type=_TYPES[file.suffix], headers=_HEADERS)

    return [Route("/", serve), Route("/console/{name:path}", serve)]
