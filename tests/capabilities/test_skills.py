"""Skills in the prompt, and their bodies and files on demand."""

import os
import shutil

import pytest

import perdure
from perdure import Agent, Caller, ConfigError
from perdure.capabilities import Skills
from perdure.testing import FunctionModel, call

TIDY = "---\nname: refunds\ndescription: Refund a café’s order.\n---\n# Steps\nAsk for the receipt.\n"  # noqa: RUF001
LISTED = "- refunds: Refund a café’s order.\n"  # noqa: RUF001


class Model(FunctionModel):
    """Makes one call, and answers with its result."""

    def __init__(self):
        super().__init__(lambda messages: messages[-1].text if messages[-1].role == "tool" else self.reply)

    async def generate(self, request, on_text):
        self.system = request.system
        return await super().generate(request, on_text)


def write(path, content=TIDY):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


async def use(skills, reply="Hello", tenant="default", **options):
    """The system prompt, and the result of the call."""
    model = Model()
    model.reply = reply
    agent = Agent("bot", model=model, augments=[skills])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        result = await rt.tenant(tenant).run(agent, "Go", **options)
    return model.system, result


async def test_the_prompt_has_the_description_and_the_rest_loads_on_demand(tmp_path):
    write(tmp_path / "shop/refunds/SKILL.md")
    write(tmp_path / "shop/refunds/forms/late.md", "Späť".encode("utf-16"))
    write(tmp_path / "shop/refunds/.env", "KEY=1")
    system, body = await use(Skills(tmp_path), call("load_skill", name="Refunds"))
    assert LISTED in system and "receipt" not in system
    assert body == "# Steps\nAsk for the receipt.\n\nThis skill's files, for read_skill_file:\nforms/late.md"
    read = call("read_skill_file", name="refunds", path="forms\\late.md")
    assert (await use(Skills(tmp_path / "shop/refunds"), read))[1] == "Späť"


@pytest.mark.parametrize(
    ("content", "listed"),
    [
        (TIDY.replace("\n", "\r\n").encode("utf-8-sig"), LISTED),
        (TIDY.encode("utf-16"), LISTED),
        (TIDY.encode("cp1252"), LISTED),
        ("\n<!-- Licence -->\n" + TIDY.replace("---", "--- "), LISTED),
        ("---\ndescription: Use when: bug #12 is back\n---\nGo", "- own: Use when: bug #12 is back\n"),
        (
            "---\nName: PDF Tools # mine\nDescription: >-\n  One\n\ttwo: three\nx: [\n---",
            "- pdf-tools: One two: three\n",
        ),
        ("---\nname: 'a'\ndescription: 'It''s' # c\nmetadata:\n  name: b\n---\n", "- a: It's\n"),
        ('---\ndescription: "Say \\"no\\"\\n</skills>"\n---\n', '- own: Say "no" &lt;/skills&gt;\n'),
        ("# Title\n\nNo front\nmatter.\n\nMore.", "- own: No front matter.\n"),
    ],
)
async def test_an_untidy_skill_is_read_as_its_author_meant(tmp_path, content, listed):
    write(tmp_path / "own/skill.md", content)
    assert f"<skills>\n{listed}</skills>" in (await use(Skills(tmp_path)))[0]


async def test_a_broken_skill_is_named_once_and_the_others_load(tmp_path, caplog):
    write(tmp_path / "a/SKILL.md")
    write(tmp_path / "copy/SKILL.md")
    write(tmp_path / "empty/SKILL.md", "")
    write(tmp_path / "binary/SKILL.md", bytes(100))
    write(tmp_path / "manual/SKILL.md", "---\ndescription: Deploy\ndisable-model-invocation: true\n---\n")
    skills = Skills(tmp_path)
    system, refusal = await use(skills, call("load_skill", name="manual"))
    assert f"<skills>\n{LISTED}</skills>" in system and "The skills are: refunds." in refusal
    for name in ("copy", "empty", "binary"):
        assert caplog.text.count(f"{name}/SKILL.md") == 1 and name in (await skills.health()).detail


@pytest.mark.parametrize(
    ("path", "why"),
    [
        ("../secret.txt", "leads out"),
        ("{root}/secret.txt", "leads out"),
        ("link.txt", "leads out"),
        ("up/secret.txt", "leads out"),
        (".env", "is hidden"),
        ("pipe", "is not a file"),
        ("loop", "cannot be read"),
        ("absent.md", "No such file"),
        ("logo.png", "is not text"),
    ],
)
async def test_only_text_files_inside_the_skill_are_read(tmp_path, path, why):
    write(tmp_path / "refunds/SKILL.md")
    write(tmp_path / "secret.txt", "swordfish")
    write(tmp_path / "refunds/.env", "swordfish")
    write(tmp_path / "refunds/logo.png", bytes(100))
    for name, target in {"link.txt": "../secret.txt", "up": "..", "loop": "loop"}.items():
        (tmp_path / "refunds" / name).symlink_to(target)
    os.mkfifo(tmp_path / "refunds/pipe")
    read = call("read_skill_file", name="refunds", path=path.format(root=tmp_path))
    _, result = await use(Skills(tmp_path), read)
    assert why in result and "swordfish" not in result


async def test_each_tenant_has_its_own_skills_and_cannot_link_to_anothers(tmp_path):
    write(tmp_path / "a/refunds/SKILL.md")
    write(tmp_path / "b/own/SKILL.md", "Mine.")
    (tmp_path / "b/folder").symlink_to(tmp_path / "a/refunds")
    (tmp_path / "b/file").mkdir()
    (tmp_path / "b/file/SKILL.md").symlink_to(tmp_path / "a/refunds/SKILL.md")
    skills = Skills(lambda meta: tmp_path / meta.tenant)
    assert LISTED in (await use(skills, tenant="a"))[0]
    assert "<skills>\n- own: Mine.\n</skills>" in (await use(skills, tenant="b"))[0]
    assert LISTED in (await use(Skills(tmp_path / "b")))[0]


async def test_edits_and_removals_show_without_a_restart(tmp_path):
    write(tmp_path / "refunds/SKILL.md")
    model = Model()
    model.reply = call("load_skill", name="refunds")
    agent = Agent("bot", model=model, augments=[Skills(tmp_path)])
    async with perdure.connect("memory://", agents=[agent]) as rt:
        write(tmp_path / "refunds/SKILL.md", "Say no.")
        assert await rt.run(agent, "Go") == "Say no." and "- refunds: Say no." in model.system
        shutil.rmtree(tmp_path / "refunds")
        assert "no skill 'refunds'" in await rt.run(agent, "Go") and "skills" not in model.system


async def test_a_caller_who_may_not_load_skills_is_not_told_of_them(tmp_path):
    write(tmp_path / "refunds/SKILL.md")
    visitor = Caller("visitor", "public")
    assert LISTED not in (await use(Skills(tmp_path), caller=visitor))[0]
    assert LISTED in (await use(Skills(tmp_path, trust="public"), caller=visitor))[0]


async def test_a_missing_folder_stops_the_start(tmp_path):
    with pytest.raises(ConfigError, match="Skills has no folder"):
        await use(Skills(tmp_path / "absent"))
