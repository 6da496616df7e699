"""Searching a folder of documents."""

import asyncio
import io
import json
import os
import sys

import pypdf
import pytest

import perdure
from perdure import Agent, ConfigError
from perdure.capabilities import Knowledge
from perdure.capabilities.knowledge import documents
from perdure.testing import FunctionModel, call

POLICY = "# Shop\n\n## Refunds\n\nThe café refunds within 30 days.\nKeep the €5 receipt.\n\n## Hours\nAll.\n"
REFUNDS = {
    "file": "policy.md",
    "place": "lines 5-6",
    "heading": "Shop > Refunds",
    "text": "The café refunds within 30 days.\nKeep the €5 receipt.",
}


lasting = pytest.mark.parametrize("kind", ["sqlite", "postgres"], indirect=True)


def librarian(path, **options):
    def reply(messages):
        last = messages[-1]
        return last.text if last.role == "tool" else call("search_knowledge", query=last.text)

    return Agent("librarian", model=FunctionModel(reply), augments=[Knowledge(path, **options)])


async def search(rt, query):
    return json.loads(await rt.run("librarian", query))


async def files(rt, query):
    return sorted(hit["file"] for hit in await search(rt, query))


async def found(folder, query, **options):
    async with perdure.connect("memory://", agents=[librarian(folder, **options)]) as rt:
        return await search(rt, query)


def pdf(*pages, password=None):
    from pypdf.generic import ContentStream, DictionaryObject, NameObject

    def table(**entries):
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in entries.items()})

    writer, out = pypdf.PdfWriter(), io.BytesIO()
    font = table(Subtype=NameObject("/Type1"), BaseFont=NameObject("/Helvetica"))
    for text in pages:
        page, stream = writer.add_blank_page(600, 800), ContentStream(None, writer)
        stream.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page[NameObject("/Resources")] = table(Font=table(F1=font))
        page.replace_contents(stream)
    if password:
        writer.encrypt(password)
    writer.write(out)
    return out.getvalue()


@pytest.fixture
def docs(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/policy.md").write_bytes(POLICY.encode())
    return tmp_path / "docs"


@pytest.fixture
def parsed(monkeypatch):
    """The text files that were parsed."""
    seen = []
    monkeypatch.setitem(documents.READERS, ".txt", lambda data: seen.append(data) or documents.plain(data))
    return seen


async def test_results_cite_their_place_and_follow_the_files(connect, docs):
    async with connect(librarian(docs)) as rt:
        assert await search(rt, 'where\'s my "receipt"?') == [REFUNDS]
        (docs / "policy.md").write_text(POLICY.replace("receipt", "voucher"), "utf-8")
        (docs / "new.txt").write_text("A voucher lasts a year.")
        assert await files(rt, "receipt") == [] and await files(rt, "voucher") == ["new.txt", "policy.md"]
        (docs / "policy.md").unlink()
        (docs / "new.txt").rename(docs / "moved.txt")
        assert await files(rt, "voucher") == ["moved.txt"]
        (docs / "moved.txt").write_bytes(bytes(100))
        assert await files(rt, "voucher") == []


@lasting
async def test_a_restart_indexes_only_what_changed(connect, docs, parsed):
    for name in "abc":
        (docs / f"{name}.txt").write_text(f"Parcel {name}")
    async with connect(librarian(docs)):
        assert len(parsed) == 3
    (docs / "a.txt").touch()
    (docs / "b.txt").write_text("Parcel z")
    async with connect(librarian(docs)) as rt:
        assert await files(rt, "parcel") == ["a.txt", "b.txt", "c.txt"] and parsed[3:] == [b"Parcel z"]


@lasting
async def test_indexing_that_is_cut_short_goes_on_where_it_stopped(connect, docs, parsed):
    class Stuck:
        model = "stuck"

        async def embed(self, texts):
            if "Parcel b" in texts[0]:
                starting.cancel()
                await asyncio.Event().wait()
            return [[1.0] for _ in texts]

    async def start():
        async with connect(librarian(docs, embedder=Stuck())):
            pass

    for name in "abc":
        (docs / f"{name}.txt").write_text(f"Parcel {name}")
    await asyncio.wait([starting := asyncio.create_task(start())])
    assert starting.cancelled() and len(parsed) == 2
    async with connect(librarian(docs)) as rt:
        assert await files(rt, "parcel") == ["a.txt", "b.txt", "c.txt"] and len(parsed) == 3


@lasting
async def test_workers_that_index_at_once_store_each_passage_once(connect, docs):
    names = [f"{number:02}.txt" for number in range(20)]
    for name in names:
        (docs / name).write_text("Parcel")
    agent, together = librarian(docs, limit=50), asyncio.Barrier(2)

    async def work():
        async with connect(agent) as rt:
            result = await files(rt, "parcel")
            await together.wait()
            return result

    assert await asyncio.gather(work(), work()) == [names, names]


async def test_a_tenant_searches_only_its_own_folder(connect, docs, tmp_path, caplog):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/mine.txt").write_text("No receipt needed.")
    (tmp_path / "other/file.md").symlink_to(docs / "policy.md")
    (tmp_path / "other/folder").symlink_to(docs)
    async with connect(librarian(lambda meta: tmp_path / meta.tenant)) as rt:
        assert await files(rt.tenant("docs"), "receipt") == ["policy.md"]
        assert await files(rt.tenant("other"), "receipt") == ["mine.txt"]
    assert "file.md leads out" in caplog.text and "folder leads out" in caplog.text


@lasting
async def test_an_embedder_added_later_finds_by_meaning(connect, docs):
    class Meanings:
        model = "meanings"

        async def embed(self, texts):
            return [[1.0, 0.0] if "receipt" in text or "proof" in text else [0.0, 1.0] for text in texts]

    async with connect(librarian(docs)) as rt:
        assert await search(rt, "proof") == []
    async with connect(librarian(docs, embedder=Meanings())) as rt:
        assert await search(rt, "proof") == [REFUNDS]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
async def test_files_read_the_same_however_they_were_saved(docs, encoding):
    (docs / "policy.md").write_bytes(POLICY.replace("\n", "\r\n").encode(encoding))
    assert await found(docs, "receipt") == [REFUNDS]


async def test_colour_codes_and_a_stray_zero_hide_no_word(docs):
    (docs / "policy.md").write_bytes(POLICY.replace("receipt", "\x1b[32mreceipt\x1b[0m\0").encode())
    assert await found(docs, "receipt") == [REFUNDS]


async def test_markdown_headings_are_told_from_code_and_front_matter(docs):
    (docs / "a.md").write_text("---\ntitle: x\n---\nSetup\n=====\n```sh\n# comment\nmake\n```\n# Lonely C#\n")
    [code], [lonely] = await found(docs, "make"), await found(docs, "lonely")
    assert (code["heading"], code["place"], lonely["text"]) == ("Setup", "lines 6-9", "Lonely C#")


async def test_html_is_read_as_a_browser_shows_it(docs):
    page = (
        '<meta charset="windows-1251"><script>zebra = "<p>"</script>\n<h1>Цены</h1>\n'
        "<p>Z<b>ebra</b> &amp;\n  foal<table><tr><td>1<td>2</table>"
    )
    (docs / "a.HTML").write_bytes(page.encode("cp1251"))
    cited = {
        "file": "a.HTML",
        "place": "part 1",
        "heading": "Цены",
        "text": "Zebra & foal\n\n| 1 | 2 |\n| --- | --- |",
    }
    assert await found(docs, "zebra") == [cited]


async def test_a_long_text_is_cut_into_bounded_passages_that_lose_nothing(docs):
    words = [f"zebra{number}" for number in range(900)]
    (docs / "long.txt").write_text(" ".join(words[:500]) + "\n\n" + "\n".join(words[500:]))
    texts = [hit["text"] for hit in await found(docs, "long", limit=50)]
    assert max(map(len, texts)) <= 1000 and sorted(" ".join(texts).split()) == sorted(words)


async def test_a_pdf_is_cited_by_page(docs):
    (docs / "a.pdf").write_bytes(pdf("Horses", "Zebras graze"))
    assert await found(docs, "zebra") == [{"file": "a.pdf", "place": "page 2", "text": "Zebras graze"}]


async def test_without_its_extra_a_pdf_is_named_and_skipped(docs, monkeypatch, caplog):
    (docs / "a.pdf").write_bytes(pdf("A receipt"))
    monkeypatch.setitem(sys.modules, "pypdf", None)
    assert await found(docs, "receipt") == [REFUNDS]
    assert "a.pdf is a PDF" in caplog.text and "[pdf] extra" in caplog.text


async def test_each_unreadable_file_is_named_once_and_skipped(docs, caplog):
    bad = {
        "cut.pdf is damaged": pdf("A receipt")[:200],
        "locked.pdf needs a password": pdf("A receipt", password="x"),
        "scan.pdf has no text": pdf(""),
        "zeros.txt is not text": bytes(100),
        "memo.docx is damaged": b"PK",
        "memo.odt is in a format that is not read": b"PK",
        "deep.html has elements nested": b"<div>" * 2000 + b"A receipt",
    }
    for fault, data in bad.items():
        (docs / fault.split()[0]).write_bytes(data)
    os.mkfifo(docs / "pipe.txt")
    (docs / ".hidden.md").write_text("A receipt")
    async with perdure.connect("memory://", agents=[librarian(docs)]) as rt:
        assert await search(rt, "receipt") == [REFUNDS]
        detail = (await rt.health())["Knowledge"].detail
    for fault in [*bad, "pipe.txt is not a file"]:
        assert caplog.text.count(fault) == 1 and fault in detail


async def test_a_terminal_is_shown_progress(docs, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert await found(docs, "receipt") == [REFUNDS] and "Indexing" in terminal.getvalue()


async def test_a_missing_folder_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match="Knowledge has no folder"):
        await found(tmp_path / "absent", "receipt")
