import importlib.util
import sys
import uuid

import pytest
from fastapi import FastAPI

from tests.release.surface import commands, exports, product, schemas, snapshot
from tests.release.surface.compare import breaks, unwritten


async def test_the_public_surface_is_the_pinned_one():
    if problem := snapshot.check(await product.surface()):
        pytest.fail(problem, pytrace=False)


SAMPLE = """
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Annotated, Literal, Protocol, Required, TypedDict, Unpack, overload
import typer
from pydantic import BaseModel, Field

__all__ = ["start", "wrap", "Box", "Point", "Colour", "Missing", "Store", "Context", "Middleware"]

class Options(TypedDict, total=False):
    delay: float

async def start(
    first, /, agent: str | int, input=None, *, limit=5, **options: Unpack[Options]
) -> str | None: ...

@overload
def wrap(fn: int, /): ...
@overload
def wrap(*, retries: int = 0): ...
def wrap(fn=None, /, **options): ...

class Box:
    def __init__(self, size):
        self.size, self._lid = size, 1
    def open(self): ...

@dataclass
class Point:
    x: int
    tags: list = field(default_factory=list)

class Colour(StrEnum):
    RED = "red"

class Missing(LookupError): ...

class Store(Protocol):
    def get(self, key: str): ...
    def close(self): return None

class Context(Protocol):
    def now(self): ...

class Middleware(Protocol):
    def around(self): return 1

class Exit(IntEnum):
    PAUSED, REFUSED = 3, 6

app = typer.Typer(add_completion=False)
@app.command()
def show(id: str, depth: Annotated[int, typer.Option("--depth", "-d")] = 1): ...
@app.command()
def prune(): ...

class Asked(BaseModel):
    busy: Literal["queue", "reject"] = "queue"
    page: int = Field(10, le=100)
    wait: float = Field(1, ge=0, lt=9)
    label: str = Field("a", max_length=8)
    slug: str = Field("a", pattern="^a")

class Row(BaseModel):
    cost: float
    state: Literal["new", "old"]

class Answer(BaseModel):
    rows: list[Row]

PATH = "/runs"
"""

BREAKING = [
    ('"start", ', "", "sample.start: it was removed"),
    ("async def start", "def start", "sample.start: `is`"),
    ("-> str | None", "-> str | int | None", "sample.start: `gives`"),
    ("agent: str | int", "agent: str", "(agent): `takes`"),
    ("input=None", "value=None", "(input): it was removed"),
    ("input=None", "input", "(input): `required`"),
    ("input=None", "new=0, input=None", "(input): `has`"),
    ("input=None, *,", "*, input=None,", "(input): `has`"),
    ("/, agent: str | int,", "agent: str | int, /,", "(agent): `has`"),
    ("limit=5", "limit=6", "(limit): `default`"),
    ("limit=5", "limit=5, new", "(new): it is new and required"),
    ("delay: float", "pause: float", "(delay): it was removed"),
    ("delay: float", "delay: Required[float]", "(delay): `required`"),
    ("retries: int = 0", "retries: int = 1", "wrap (retries): `default`"),
    ("(self, size)", "(self, size, new)", "Box (new): it is new and required"),
    ("self.size,", "self._size,", "Box .size: it was removed"),
    ("def open", "def _open", "Box .open: it was removed"),
    ("    x: int\n", "", "Point .x: it was removed"),
    ("x: int", "x: int; y: int", "Point (y): it is new and required"),
    ("default_factory=list", "default_factory=lambda: [1]", "Point (tags): `default`"),
    ('RED = "red"', 'RED = "rot"', "Colour .RED: `value`"),
    ("LookupError", "Exception", "Missing: `has`"),
    ("class Store(Protocol):", "class Store(Protocol):\n    def put(self): 'Doc.'", ".put: it is new and"),
    ("class Store(Protocol):", "class Store(Protocol):\n    name: str", ".name: it is new and required"),
    ("key: str", "key: str, fresh=False", ".get (fresh): it is new and required"),
    ("key: str", "key: str | int", ".get (key): `type`"),
    ("return None", "...", ".close: `default`"),
    ("def close", "def flush(self): return 0\n    def close", "Store .flush: it is new and required"),
    ("def close", "size: int = 0\n    def close", "Store .size: it is new and required"),
    ("def around", "def after(self): ...\n    def around", "Middleware .after: it is new and required"),
    ("return 1", "...", ".around: `required`"),
    ("PAUSED, REFUSED", "REFUSED, PAUSED", "exit PAUSED: `value`"),
    ("ge=0", "gt=0", "setting .wait: `least`"),
    ("le=100", "lt=100", "body .page: `most`"),
    ("max_length=8", "max_length=8, pattern='^a'", "setting .label: `rules`"),
    ('"^a"', '"^a$"', "body .slug: `rules`"),
    ("le=100", "le=100, multiple_of=5", "setting .page: `rules`"),
    ("def prune", "def purge", "command perdure prune: it was removed"),
    (', "-d"', "", "show -d: it was removed"),
    ('"-d")] = 1', '"-d")] = 2', "--depth: `default`"),
    ("prune()", "prune(age: int)", "prune AGE: it is new and required"),
    ('"queue", "reject"', '"queue", "steer"', "body .busy: `takes`"),
    ("le=100", "le=50", "setting .page: `most`"),
    ("le=100", "ge=1, le=100", "setting .page: `least`"),
    ("Field(10,", "Field(20,", "setting .page: `default`"),
    ("page: int", "new: int; page: int", "body .new: it is new and required"),
    ("cost: float", "price: float", "response .rows * .cost: it was removed"),
    ("cost: float", "cost: float | None", ".cost: `gives`"),
    ("cost: float", "cost: float = 0", ".cost: `always`"),
    ('"new", "old"', '"new", "aged"', ".state: `has`"),
    ('"/runs"', '"/jobs"', "route POST /runs: it was removed"),
]

COMPATIBLE = [
    ('"start", ', '"start", "Options", '),
    ("first, /", "renamed, /"),
    ("first, /", "first"),
    ("agent: str | int", "agent: str | int | None"),
    ("agent: str | int", "agent: str | int = ''"),
    ("-> str | None", "-> str"),
    ("*, limit=5", "limit=5"),
    ("limit=5", "new=0, limit=5"),
    ("delay: float", "delay: float; new: int"),
    ("def open(self): ...", "def open(self): ...\n    def shut(self, how): ..."),
    ("default_factory=list)", "default_factory=list); z: int = 0"),
    ('RED = "red"', 'RED = "red"; BLUE = "blue"'),
    ("LookupError", "KeyError"),
    ("def around", "def after(self, how): return None\n    def around"),
    ("REFUSED = 3, 6", "REFUSED, LATE = 3, 6, 8"),
    ("lt=9", "le=9"),
    ("ge=0", "gt=-1"),
    (', pattern="^a"', ""),
    ("class Context(Protocol):", "class Context(Protocol):\n    def uuid(self): ..."),
    ("def prune(): ...", "def prune(): ...\n@app.command()\ndef new(id: str): ..."),
    ("prune()", "prune(force: bool = False)"),
    ("id: str, depth", "run: str, depth"),
    ('"queue", "reject"', '"queue", "reject", "steer"'),
    ("le=100", "le=200"),
    ("page: int", "new: int = 0; page: int"),
    ("cost: float", "cost: float; tokens: int"),
    ('"new", "old"', '"new", "old", "lost"'),
]


def surface_of(source, folder):
    file = folder / f"{uuid.uuid4().hex}.py"
    file.write_text(source)
    spec = importlib.util.spec_from_file_location(f"sample{file.stem}", file)
    module, served = importlib.util.module_from_spec(spec), FastAPI()
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)

        @served.post(module.PATH)
        def route(asked: module.Asked) -> module.Answer: ...

        module.__name__ = "sample"  # until now it had its own, because overloads are registered by name
        found = exports.entries(module) | commands.entries(module.app) | commands.exits(module.Exit)
        return found | schemas.model("setting", module.Asked) | schemas.routes(served.openapi())


@pytest.fixture(scope="module")
def pinned(tmp_path_factory):
    return surface_of(SAMPLE, tmp_path_factory.mktemp("sample"))


@pytest.fixture
def changed(tmp_path):
    def changed(old, new):
        assert SAMPLE.count(old) == 1
        return surface_of(SAMPLE.replace(old, new), tmp_path)

    return changed


@pytest.mark.parametrize(("old", "new", "complaint"), BREAKING, ids=[each[2] for each in BREAKING])
def test_a_break_is_caught(pinned, changed, old, new, complaint):
    assert complaint in "\n".join(breaks(pinned, changed(old, new)))


@pytest.mark.parametrize(("old", "new"), COMPATIBLE)
def test_a_compatible_change_is_noticed_and_let_through(pinned, changed, old, new):
    current = changed(old, new)
    assert unwritten(pinned, current)
    assert breaks(pinned, current) == []


@pytest.fixture
def root(pinned, tmp_path):
    """A repository whose docs show part of the sample, with that part pinned."""
    (tmp_path / snapshot.FILE).parent.mkdir(parents=True)
    (tmp_path / snapshot.FILE).write_text("{}")
    (tmp_path / "CHANGELOG.md").write_text("")
    (tmp_path / "README.md").write_text("Open the Box.\n```python\nawait start(1, 'a', limit=2)\n```")
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/architecture.md").write_text("`Point`")
    assert snapshot.write(pinned, tmp_path) is None
    return tmp_path


@pytest.mark.parametrize(
    ("old", "new"), [('"Box", ', ""), ("x: int", "y: int"), ("delay: float", "pause: float")]
)
def test_what_no_user_doc_shows_changes_freely(root, changed, old, new):
    assert snapshot.check(changed(old, new), root) is None


def test_an_addition_is_pinned_once_the_docs_show_it_and_stays_so(root, pinned, changed):
    grown = changed("limit=5", "limit=5, extra=0")
    assert snapshot.check(grown, root) is None
    (root / "docs/more.md").write_text("Give `extra=`.")
    assert "--write" in snapshot.check(grown, root)
    assert snapshot.write(grown, root) is None
    (root / "docs/more.md").unlink()
    assert snapshot.write(grown, root) is None
    assert "start (extra): it was removed" in snapshot.check(pinned, root)


NAMED = "## Unreleased\n\n- The limit is 6.\n  Upgrade: pass 5.\n  Breaks: `sample.start (limit)`.\n"


@pytest.mark.parametrize(
    "changelog",
    [
        "",
        NAMED.replace("Upgrade: pass 5.", "Sorry."),
        NAMED.replace("Breaks:", "See"),
        NAMED.replace("(limit)", "(input)"),
        NAMED.replace("Unreleased", "Unreleased\n\n## 1.1.0"),
    ],
    ids=["empty", "no upgrade step", "a mere mention", "another entry", "an earlier release"],
)
def test_a_break_that_the_changelog_does_not_name_is_refused(root, pinned, changed, changelog):
    (root / "CHANGELOG.md").write_text(changelog)
    for act in (snapshot.check, snapshot.write):
        assert "start (limit): `default` was 5" in act(changed("limit=5", "limit=6"), root)
    assert snapshot.check(pinned, root) is None


def test_a_break_that_the_changelog_names_is_accepted_and_no_other(root, changed):
    (root / "CHANGELOG.md").write_text(NAMED)
    assert "(new): it is new and required" in snapshot.write(changed("limit=5", "limit=6, new"), root)
    assert snapshot.write(changed("limit=5", "limit=6"), root) is None
    assert snapshot.check(changed("limit=5", "limit=6"), root) is None
