"""Agent Skills: folders of instructions that a model loads when it needs them."""

import asyncio
import functools
import logging
import os
import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from itertools import islice
from pathlib import Path
from typing import Any

from perdure.agents.tool import FunctionTool
from perdure.capabilities.folders import Folder, FolderSource
from perdure.capabilities.front_matter import front_matter
from perdure.capabilities.reading import (
    Unreadable,
    bytes_inside,
    decoded,
    encoding_warning,
    is_visible,
    printable_name,
    stamp,
    why_refused,
)
from perdure.kernel.agent.extensions import Augment, Health
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import RunMeta, Trust
from perdure.kernel.tools.tool import ToolContext

MAX_SKILLS = 500
"""Every skill's description is in every prompt, so more would fill the window."""
MAX_FOLDERS = 5000
"""The folder is searched for each prompt. This bounds the cost of one that was given by mistake."""
MAX_DEPTH = 4
"""Enough for a collection of plugins, as in `plugins/NAME/skills/NAME`."""
MAX_BYTES = 4 * 2**20
"""Of one file. That is already more text than a model's window holds."""
MAX_NAME = 64
"""The limit of the Agent Skills format."""
MAX_DESCRIPTION = 2048
"""Twice the format's limit, which real skills exceed."""
MAX_LISTED = 200
"""The files that `load_skill` names. A skill that bundles a library would drown its instructions."""
_PAPERWORK = re.compile(r"readme|licen[cs]e|changelog|contributing")

logger = logging.getLogger("perdure")


@dataclass(frozen=True, slots=True)
class Skill:
    name: str
    description: str
    file: Path
    warning: str
    """Why its text may be garbled, or empty."""


class Skills(Augment):
    """Names and descriptions are in the prompt. A skill's body and files are read on demand.

    Args:
        path: A folder of skills, one skill's folder, or a function of the `RunMeta` that gives either.
        trust: The least trust that is shown the skills and may load them.
    """

    def __init__(self, path: FolderSource, *, trust: Trust | str = Trust.USER) -> None:
        self._folder = Folder(path, "Skills")
        self.tools = [
            FunctionTool(each, effect="read", trust=trust) for each in (self.load_skill, self.read_skill_file)
        ]
        self._trust = Trust(trust)
        # The folder is read for every prompt, and a fault is worth one line of the log.
        self._warn = functools.lru_cache(1024)(logger.warning)

    async def start(self) -> None:
        """Check the folder, and read the skills of a fixed one. Raises `ConfigError`."""
        self._folder.check()
        if self._folder.fixed:
            await self._scan(self._folder.fixed)

    async def health(self) -> Health:
        """Reports the number of skills in a fixed folder, and why any were left out."""
        if not self._folder.fixed:
            return Health()
        self._folder.check()
        skills, faults = await self._scan(self._folder.fixed)
        return Health(detail=" ".join([f"Skills: {len(skills)}.", *faults[:10]]))

    async def guidance(self, meta: RunMeta) -> str:
        """Lists each skill's name and description, if the caller has the trust to load them."""
        if not meta.caller.trust.reaches(self._trust):
            return ""
        skills = await self._skills(meta)
        listed = "".join(
            f"- {name}: {escape(each.description, quote=False)}\n" for name, each in sorted(skills.items())
        )
        return listed and (
            "When a task fits one of these skills, call load_skill first and follow what it says.\n"
            f"<skills>\n{listed}</skills>"
        )

    async def load_skill(self, ctx: ToolContext[Any], name: str) -> str:
        """Get a skill's instructions, and the list of its files.

        Args:
            name: The skill's name.
        """
        return await asyncio.to_thread(_instructions, await self._skill(ctx, name))

    async def read_skill_file(self, ctx: ToolContext[Any], name: str, path: str) -> str:
        """Read a text file that comes with a skill.

        Args:
            name: The skill's name.
            path: The file's path within the skill, such as references/forms.md.
        """
        return await asyncio.to_thread(_text, await self._skill(ctx, name), path)

    async def _skill(self, meta: RunMeta, name: str) -> Skill:
        skills = await self._skills(meta)
        if skill := skills.get(_name(name)):
            return skill
        raise InvalidInput(f"There is no skill {name!r}. The skills are: {', '.join(skills) or 'none'}.")

    async def _skills(self, meta: RunMeta) -> dict[str, Skill]:
        root = await self._folder.named_for(meta)
        if not (self._folder.fixed or root.exists()):
            return {}
        return (await self._scan(root))[0]

    async def _scan(self, root: Path) -> tuple[dict[str, Skill], list[str]]:
        # People link skills into their own folder. A link in one tenant's could lead to another's.
        skills, faults = await asyncio.to_thread(_scan, root, follow_links=bool(self._folder.fixed))
        for fault in faults:
            self._warn("Skills in %s: %s", root, fault)
        return skills, faults


def _scan(root: Path, follow_links: bool) -> tuple[dict[str, Skill], list[str]]:
    skills: dict[str, Skill] = {}
    faults: list[str] = []
    root = root.resolve()
    found_any = False
    for file in _skill_files(root, follow_links, faults):
        found_any = True
        if len(skills) == MAX_SKILLS:
            faults.append(f"Only the first {MAX_SKILLS} skills were loaded.")
            break
        try:
            skill = _parsed(file.parent.resolve() / file.name, stamp(file))
            if skill and (first := skills.setdefault(skill.name, skill)).file != skill.file:
                raise Unreadable(f"has the name {first.name}, which another skill has")
            if skill and skill.warning:
                faults.append(f"{printable_name(file, root)} {skill.warning}.")
        except Unreadable as error:
            faults.append(f"{printable_name(file, root)} {error}, so it was skipped.")
    if not found_any and not faults:
        faults.append("No folder here has a file named SKILL.md.")
    return skills, faults


def _skill_files(root: Path, follow_links: bool, faults: list[str]) -> Iterator[Path]:
    """Each SKILL.md under `root`, the shallowest first. What is skipped is added to `faults`."""
    folders = deque([(root, 0)])
    for _ in range(MAX_FOLDERS):
        folder, depth = folders.popleft()
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            faults.append(
                f"{printable_name(folder, root)} cannot be read: {error.strerror}, so it was skipped."
            )
            names = []
        if own := [name for name in names if name.lower() == "skill.md"]:
            yield folder / own[0]
        else:
            faults.extend(
                f"{printable_name(folder / name, root)} was skipped: "
                "a skill is a folder with a file named SKILL.md."
                for name in names
                if _meant_as_skill(folder / name, depth)
            )
        inner_folders = [folder / name for name in names if not own and os.path.isdir(folder / name)]
        for inner in inner_folders:
            label = printable_name(inner, root)
            if not is_visible(inner.name):
                if _holds_skills(inner):
                    faults.append(f"{label} is hidden, so its skills were skipped. Rename it.")
            elif not follow_links and (why := why_refused(root, inner)):
                faults.append(f"{label} {why}, so it was skipped.")
            elif depth == MAX_DEPTH:
                faults.append(f"{label} is over {MAX_DEPTH} folders deep, so it was skipped.")
            else:
                folders.append((inner, depth + 1))
        if not folders:
            return
    faults.append(f"Only the first {MAX_FOLDERS:,} folders were searched.")


def _holds_skills(folder: Path) -> bool:
    """Whether a hidden folder has a skill near its top, as `.curated/NAME` and `.claude/skills/NAME` do."""
    if not folder.name.startswith(".") or folder.name == ".git" or folder.is_symlink():
        return False
    patterns = ("SKILL.md", "*/SKILL.md", "skills/*/SKILL.md")
    with suppress(OSError):
        return any(any(folder.glob(pattern)) for pattern in patterns)
    return False


def _meant_as_skill(path: Path, depth: int) -> bool:
    name = path.name.lower()
    flat = not depth and name.endswith(".md") and not _PAPERWORK.match(name)
    return is_visible(name) and (flat or name.startswith(("skill.", "skills.md"))) and os.path.isfile(path)


@functools.lru_cache(4096)
def _parsed(file: Path, version: tuple[int, ...]) -> Skill | None:
    """The skill in a file, or None if its author keeps it from models. `version` is the cache's key."""
    data = bytes_inside(file.parent, file, MAX_BYTES)
    fields, body = front_matter(decoded(data))
    if fields.get("disable-model-invocation", "").lower().startswith(("true", "yes")):
        return None
    paragraphs = (re.sub(r"(?m)^#+ .*", "", each) for each in re.split(r"\n\s*\n", body))
    description = fields.get("description") or " ".join(next(filter(str.strip, paragraphs), "").split())
    if not description:
        raise Unreadable("has neither a description nor instructions")
    name = _name(fields.get("name", "").partition(" #")[0]) or _name(file.parent.name) or "skill"
    return Skill(name, description[:MAX_DESCRIPTION], file, encoding_warning(data))


def _name(given: str) -> str:
    words = "".join(
        each if unicodedata.category(each)[0] in "LMN" else " "
        for each in unicodedata.normalize("NFKC", given)
    )
    return "-".join(words.lower().split())[:MAX_NAME].rstrip("-")


def _instructions(skill: Skill) -> str:
    _, body = front_matter(_text(skill, skill.file.name))
    files = list(islice(_bundled(skill), MAX_LISTED + 1))
    if len(files) > MAX_LISTED:
        files[MAX_LISTED:] = ["(and more)"]
    listing = ["", "This skill's files, for read_skill_file:", *files] if files else []
    return "\n".join([body.strip() or skill.description, *listing])


def _bundled(skill: Skill) -> Iterator[str]:
    root = skill.file.parent
    for folder, folders, names in os.walk(root):
        folders[:] = sorted(filter(is_visible, folders))
        for path in (Path(folder, name) for name in sorted(filter(is_visible, names))):
            if path != skill.file and not why_refused(root, path):
                yield printable_name(path, root)


def _text(skill: Skill, path: str) -> str:
    root = skill.file.parent
    within = Path(path.strip().replace("\\", "/"))
    try:
        if any(part.startswith(".") and part != ".." for part in within.parts):
            raise Unreadable("is hidden")
        return decoded(bytes_inside(root, root / within, MAX_BYTES))
    except Unreadable as error:
        raise InvalidInput(
            f"In the skill {skill.name}, {path!r} {error}. load_skill lists its files."
        ) from None
