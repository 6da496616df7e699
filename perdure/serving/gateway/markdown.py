"""Markdown as a tree of nodes, from which a page makes elements without ever parsing HTML.

A node is a string, which is text, or an object with a `tag` and `children`. Anybody with a token may send
text here, and a few lines can stand for a huge table or a thousand copies of a long link. So text whose tree
would be too large, too deep or too slow to make comes back as one plain paragraph.
"""

import re
import time
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from weakref import WeakValueDictionary

import anyio
from anyio.lowlevel import RunVar
from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from perdure.kernel.core.errors import ConfigError
from perdure.serving.gateway import params
from perdure.serving.gateway.access import CallerScope
from perdure.serving.gateway.views import Json

MAX_DEPTH = 32
"""Deeper than anybody nests lists, and less than the depth at which the parser drops text."""
MAX_TOKENS = 50_000
"""The parser's tokens for the blocks of one call. A table's cell takes three."""
MAX_LINK_CHARACTERS = 500_000
"""The addresses and titles of one call's links together."""
MAX_CPU_SECONDS = 1.5
"""For one call. The most prose that it may carry takes a third of that, and a mass of brackets far more."""

_SAFE_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)
_one_at_a_time = RunVar[anyio.CapacityLimiter]("markdown")
_turns: WeakValueDictionary[tuple[str, str], anyio.Lock] = WeakValueDictionary()


class _TooComplex(Exception):
    pass


class _Allowance:
    """What is left of one call's limits."""

    def __init__(self) -> None:
        self.tokens = MAX_TOKENS
        self.link_characters = MAX_LINK_CHARACTERS
        self.deadline = time.thread_time() + MAX_CPU_SECONDS


async def markdown_parse(scope: CallerScope, asked: params.Markdown) -> Json:
    # Parsing has one thread, so that it neither stalls the event loop nor takes the threads of tools.
    if _one_at_a_time.get(None) is None:
        _one_at_a_time.set(anyio.CapacityLimiter(1))
    # Each caller has one call in that thread's queue, so nobody can keep the others waiting for long.
    async with _turns.setdefault((scope.tenant, scope.caller.id), anyio.Lock()):
        documents = await anyio.to_thread.run_sync(_documents, asked.texts, limiter=_one_at_a_time.get())
    return {"items": documents}


def _documents(texts: Sequence[str]) -> list[list[Json]]:
    allowance = _Allowance()
    return [_document(text, allowance) for text in texts]


def _document(text: str, allowance: _Allowance) -> list[Json]:
    try:
        tokens = _parser().parse(text, {"allowance": allowance})
        allowance.tokens -= len(tokens)
        return _tree(tokens, allowance)
    except _TooComplex:
        allowance.tokens = 0  # or each further text of the call could cost as much again
        return [{"tag": "p", "line": 0, "children": [text]}]


@cache
def _parser() -> MarkdownIt:
    """CommonMark with tables, strikethrough and bare addresses. HTML is not recognised, so it stays text."""
    if find_spec("linkify_it") is None:
        raise ConfigError(
            "Markdown needs the package linkify-it-py. Install Perdure with its [server] extra."
        )
    parser = MarkdownIt("js-default", {"linkify": True})
    assert parser.linkify
    parser.linkify.set({"fuzzy_link": False})  # or setup.py would be a site in Paraguay
    parser.validateLink = lambda url: bool(_SAFE_ADDRESS.match(url))  # type: ignore[method-assign]
    parser.block.ruler.before("table", "limits", _check_limits, {"alt": ["paragraph", "reference"]})
    parser.inline.ruler.before("text", "limits", _check_limits)
    return parser


def _check_limits(state: StateBlock | StateInline, *_: object) -> bool:
    """A rule that the parser tries first, at each line and at each mark in it. It never matches."""
    allowance = state.env["allowance"]
    if len(state.tokens) >= allowance.tokens or time.thread_time() > allowance.deadline:
        raise _TooComplex
    return False


def _tree(tokens: Sequence[Token], allowance: _Allowance) -> list[Json]:
    """Nest the parser's flat list of opening and closing tokens."""
    blocks: list[Json] = []
    open_nodes: list[Json] = [{"children": blocks}]
    for token in _flattened(tokens):
        if token.hidden:  # the paragraph around the text of an item in a tight list
            continue
        if token.nesting < 0:
            open_nodes.pop()
            continue
        node = _node(token)
        open_nodes[-1]["children"].append(node)
        if isinstance(node, str):
            continue
        if len(open_nodes) == 1 and token.map:
            node["line"] = token.map[0]
        if token.nesting > 0:
            open_nodes.append(node)
        allowance.link_characters -= len(node.get("href", "")) + len(node.get("title", ""))
        if len(open_nodes) > MAX_DEPTH or allowance.link_characters < 0:
            raise _TooComplex
    return blocks


def _flattened(tokens: Sequence[Token]) -> list[Token]:
    return [
        each for token in tokens for each in (token.children or () if token.type == "inline" else [token])
    ]


def _node(token: Token) -> Json | str:
    match token.type:
        case "text":
            return token.content
        case "softbreak" | "hardbreak":
            return "\n"
        case "code_inline":
            return {"tag": "code", "children": [token.content]}
        case "fence" | "code_block":
            return {"tag": "pre", "children": [token.content.removesuffix("\n")]}
        case "image":  # a link, so that a model cannot make the browser fetch anything
            address = token.attrs["src"]
            return {"tag": "a", "href": address, "children": [token.content or address]}
    node: Json = {"tag": token.tag, "children": []}
    node |= {name: token.attrs[name] for name in ("href", "title", "start") if name in token.attrs}
    if style := token.attrs.get("style"):
        node["align"] = str(style).removeprefix("text-align:")
    return node
