"""The nodes that the gateway makes of Markdown. tests/console/test_replies.py has how they are drawn."""

import pytest

import perdure
from perdure import Caller, InvalidInput
from perdure.serving import Gateway, Identity
from perdure.serving.gateway import markdown


@pytest.fixture
async def parse():
    async with perdure.connect("memory://") as rt:
        session = Gateway(rt).session(Identity("default", Caller("guest", "public")), "test")

        async def parse(*texts):
            return (await session.call("markdown.parse", texts=texts))["items"]

        yield parse


def outline(node):
    """A node in brief, as in `p(a[https://example.com](text))`."""
    if isinstance(node, str):
        return node
    address = f"[{node['href']}]" if "href" in node else ""
    return f"{node['tag']}{address}({''.join(map(outline, node['children']))})"


CASES = {
    "1. a\n   ```\n   x\n\n   y\n   ```\n2. b": "ol(li(apre(x\n\ny))li(b))",
    "1. a\n\n2. b": "ol(li(p(a))li(p(b)))",
    "| h |\n|---|\n| a \\| b |": "table(thead(tr(th(h)))tbody(tr(td(a | b))))",
    '[a [b]](https://example.com/x_(y) "T")': "p(a[https://example.com/x_(y)](a [b]))",
    "<https://example.com>": "p(a[https://example.com](https://example.com))",
    "See https://example.com/a.": "p(See a[https://example.com/a](https://example.com/a).)",
    "Edit setup.py": "p(Edit setup.py)",
    "rm *.py and *.js": "p(rm *.py and *.js)",
    "\\*a\\* ***both*** `` a`b `` ~~no~~": "p(*a* em(strong(both)) code(a`b) s(no))",
    "<b onclick=x>a</b>": "p(<b onclick=x>a</b>)",
    "[a](javascript:x) [b](/v1/me)": "p([a](javascript:x) [b](/v1/me))",
    "![c](data:image/png,A)": "p(![c](data:image/png,A))",
    "![cat](https://example.com/c.png)": "p(a[https://example.com/c.png](cat))",
}


async def test_ordinary_markdown_is_understood_and_nothing_else_becomes_an_element(parse):
    documents = await parse(*CASES)
    assert ["".join(map(outline, blocks)) for blocks in documents] == list(CASES.values())


async def test_outermost_blocks_say_where_they_begin(parse):
    [blocks] = await parse("# Title\n\n7. a\n8. b\n\n```\ncode")
    assert [(block["tag"], block["line"]) for block in blocks] == [("h1", 0), ("ol", 2), ("pre", 5)]
    assert blocks[1]["start"] == 7


@pytest.mark.parametrize(
    "text",
    [
        "> " * 200 + "deep",
        "*" * 200 + "deep" + "*" * 200,
        ("|a" * 100 + "\n" + "|-" * 100 + "\n" + "a\n" * 100 + "\n") * 100,
        "[a] " * 100 + "\n\n[a]: https://example.com/" + "x" * 10_000,
    ],
    ids=["quotes", "emphasis", "cells", "links"],
)
async def test_text_that_would_make_a_huge_tree_comes_back_whole_and_plain(parse, text):
    assert await parse(text) == [[{"tag": "p", "line": 0, "children": [text]}]]


async def test_text_that_takes_too_long_comes_back_plain(parse, monkeypatch):
    monkeypatch.setattr(markdown, "MAX_CPU_SECONDS", -1)
    assert await parse("*a*") == [[{"tag": "p", "line": 0, "children": ["*a*"]}]]


async def test_too_much_text_is_refused(parse):
    with pytest.raises(InvalidInput, match="over 100,000 characters"):
        await parse("a" * 50_000, "b" * 50_001)
