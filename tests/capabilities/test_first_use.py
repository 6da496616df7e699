"""Mistakes that are easy to make with the capabilities, and what is said about them."""

import json
import shlex
import sys

import pytest

import perdure
from perdure import ConfigError
from perdure.capabilities import MCP, Chains, Files, Graph, Knowledge, Memories, Shell, Skills
from perdure.capabilities.knowledge import documents
from tests.capabilities.obedient import obedient, order

AMBIGUOUS = "şifre".encode("cp1254")


def serving(*augments, **options):
    return perdure.connect("memory://", agents=[obedient(*augments, **options)])


async def use(rt, tool, /, **arguments):
    return await rt.run("assistant", order(tool, **arguments))


async def test_a_tenants_missing_folder_means_no_skills_and_its_path_stays_in_the_log(tmp_path, caplog):
    async with serving(
        *(kind(lambda meta: tmp_path / "absent") for kind in (Skills, Knowledge, Files))
    ) as rt:
        assert "The skills are: none" in await use(rt, "load_skill", name="a")
        for said in await use(rt, "search_knowledge", query="a"), await use(rt, "list_files"):
            assert "no folder" in said and str(tmp_path) not in said
    assert str(tmp_path / "absent") in caplog.text


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: serving(Knowledge(__file__)), "Give a folder"),
        (lambda: serving(Knowledge("a"), Knowledge("b")), "Knowledge a name="),
        (lambda: serving(Memories(embedder="openai")), '"openai:NAME"'),
        (lambda: serving(tools=[Memories()]), "augments="),
        (lambda: Graph(shared=True), 'shared="team"'),
        (lambda: MCP("python srv.py"), "as a list"),
    ],
)
async def test_a_wrong_setup_names_the_way_out(make, advice):
    with pytest.raises(ConfigError, match=advice):
        async with make():
            pass


@pytest.mark.parametrize("augment", [Files("."), Shell("."), Shell(".", sandbox=False)])
async def test_what_cannot_work_on_windows_says_so_at_the_start(augment, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ConfigError, match=r"on Windows\. Run this worker in WSL"):
        await augment.start()


async def test_a_requests_command_has_its_tenant_quoted():
    agent = obedient(tools=[perdure.tool(name="pay", approval=True)(lambda: "paid")])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        (request,) = (await (await rt.tenant("Al's {shop}").start(agent, order("pay"))).wait()).requests
    assert [shlex.split(each) for each in request.command.split(", or ")] == [
        ["perdure", verb, request.id, "--tenant", "Al's {shop}"] for verb in ("approve", "deny")
    ]


async def test_what_is_garbled_misnamed_or_empty_is_in_the_log_and_in_health(tmp_path, caplog):
    for name in ("skills/flat.md", "skills/README.md", "skills/a/SKILL.md.txt", "docs/tr.txt", "none/a.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(AMBIGUOUS)
    folders = [Knowledge(tmp_path / name, name=name) for name in ("docs", "none")]
    async with serving(Skills(tmp_path / "skills"), Files(tmp_path), *folders) as rt:
        assert "another encoding" in await use(rt, "read_file", path="docs/tr.txt")
        assert (await use(rt, "none", query="tr"), len(json.loads(await use(rt, "docs", query="tr")))) == (
            "[]",
            1,
        )
        health = " ".join(each.detail for each in (await rt.health()).values())
    for words in ("flat.md", "SKILL.md.txt", "tr.txt was read as", "nothing to search"):
        assert words in health and caplog.text.count(words) == 1
    assert "README" not in health


async def test_a_damaged_pdf_is_parsed_once(tmp_path, monkeypatch):
    parsed = []
    monkeypatch.setitem(documents.READERS, ".pdf", lambda data: parsed.append(data) or documents.pdf(data))
    (tmp_path / "a.pdf").write_bytes(b"%PDF-1.4 cut")
    async with serving(Knowledge(tmp_path)) as rt:
        (tmp_path / "a.pdf").touch()
        assert await use(rt, "search_knowledge", query="a") == "[]"
    assert len(parsed) == 1


async def test_front_matter_finds_the_first_passage_and_is_not_one(tmp_path):
    (tmp_path / "a.md").write_text("---\ntags: zebra\n---\n# Shop\nOpen daily.\n")
    async with serving(Knowledge(tmp_path)) as rt:
        [hit] = json.loads(await use(rt, "search_knowledge", query="zebra"))
    assert (hit["place"], hit["text"]) == ("line 5", "Open daily.")


async def test_a_fact_can_be_retracted_with_none_added():
    fact = {"subject": "a", "relation": "b", "object": "c"}
    async with serving(Graph()) as rt:
        assert await use(rt, "graph_add", facts=[fact]) == await use(rt, "graph_add", retract=[fact])
        assert json.loads(await use(rt, "graph_neighbours", name="a"))["facts"] == []


def test_an_mcp_server_is_named_after_its_script_and_never_an_options_value():
    commands = [
        "/bin/python3 a/srv.py secret",
        "npx -y @a/files",
        "uv run python -m b",
        "node -e secret",
        "c d",
    ]
    assert [MCP(each.split()).name[4:] for each in commands] == ["srv.py", "files", "b", "node", "c"]


async def test_a_script_is_told_to_name_its_arguments():
    async with serving(Chains()) as rt:
        assert "not one of your tools" in await use(rt, "run_script", code="await add(1, 2)")


@pytest.mark.parametrize("working_folder", ["app", "app/jobs"])
async def test_files_keeps_the_applications_env_file_closed(tmp_path, monkeypatch, working_folder):
    (tmp_path / "app/jobs").mkdir(parents=True)
    (tmp_path / "app/.env").write_text("PASSWORD_OF_APP=hunter2")
    monkeypatch.chdir(tmp_path / working_folder)
    async with serving(Files(tmp_path)) as rt:
        assert "closed to agents" in await use(rt, "read_file", path="app/.env")
        assert await use(rt, "list_files", path="app") == "jobs/"
