"""Perdure's surface as it is now."""

import re
import tomllib
from importlib import import_module
from pathlib import Path

import perdure
from perdure.fabric.log.events import TYPES
from perdure.serving import create_app
from perdure.serving.cli.app import app
from perdure.serving.cli.exits import Exit
from perdure.serving.declared.schema import Declarations, Served
from perdure.serving.gateway.errors import CODES
from perdure.serving.gateway.table import METHODS, STREAM
from perdure.serving.rpc import connection
from tests.release.surface import commands, exports, schemas

ROOT = Path(perdure.__file__).parents[1]
PACKAGES = ["perdure", "perdure.kernel", "perdure.capabilities", "perdure.serving", "perdure.testing"]


async def surface():
    found = {}
    for name in [*PACKAGES, *_adapters()]:
        found |= exports.entries(import_module(name))
    found |= exports.of_class("a tool", type(perdure.tool(_plain)))
    found |= _events()
    found |= commands.entries(app)
    found |= commands.exits(Exit)
    found |= schemas.model("setting", perdure.Settings)
    found |= schemas.model("perdure.toml", Declarations) | schemas.model("perdure.toml", Served)
    found |= await _routes() | _methods()
    found |= {f"error {code}": {"status": status} for status, code in CODES.values()}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return found | {f"extra {name}": {} for name in project["optional-dependencies"]}


def _events():
    """Their fields are stored, so each is pinned, whether or not the docs show it."""
    found = {f"event {kind}": {} for kind in perdure.EventKind}
    for kind, type in TYPES.items():
        found[f"event {kind}"]["has"] = sorted(type.fields.__annotations__)
        found[f"event {kind}"]["always"] = sorted(type.fields.__required_keys__)
    return found


def _plain():
    """`@tool` makes an object whose class is not exported."""


def _adapters():
    for file in sorted((ROOT / "perdure/infrastructure").rglob("*.py")):
        if file.parent.name != "serving_factory" and re.search(
            "^__all__", file.read_text("utf-8"), re.MULTILINE
        ):
            yield ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


async def _routes():
    async with perdure.connect("memory://", worker=False) as rt:
        served = create_app(rt)
        found = schemas.routes(served.openapi())
    for route in served.routes:  # some are in no document
        for verb in (
            set(getattr(route, "methods", ["WEBSOCKET"])) - {"HEAD"} if hasattr(route, "path") else ()
        ):
            found.setdefault(f"route {verb} {route.path}", {})
    return found


def _methods():
    """One of the table takes and gives what its route does."""
    found = {
        f"rpc {each.name}": {
            "route": f"{each.verb} {each.path}",
            "has": sorted(f"{trust} trust" for trust in perdure.Trust if trust.reaches(each.trust)),
        }
        for each in [*METHODS.values(), STREAM]
    }
    found |= schemas.model(f"rpc {connection.SIGN_IN}", connection.SignIn)
    found |= schemas.model(f"rpc {connection.UNSUBSCRIBE}", connection.Unsubscribe)
    return found | {f"rpc {name}": {"is": "notification"} for name in (connection.EVENT, connection.ENDED)}
