"""The tools, and the policy that puts a plan's diff before a person."""

import asyncio
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from perdure.agents.evaluating import EVALUATING
from perdure.agents.extensions import listed
from perdure.agents.tool import FunctionTool
from perdure.capabilities.files import text
from perdure.capabilities.files.journal import Entry, Journal, settled
from perdure.capabilities.files.plan import Change, planned
from perdure.capabilities.files.tree import Tree, version_of
from perdure.capabilities.folders import FolderSource, PathLike, Workspace
from perdure.capabilities.private_files import PrivateFiles, checked_exposed
from perdure.kernel.agent.extensions import Augment
from perdure.kernel.core.errors import ConfigError, InvalidInput, NotExecuted
from perdure.kernel.core.identity import RunMeta, Trust
from perdure.kernel.tools.policy import Action, Allow, Deny
from perdure.kernel.tools.sandbox import RuntimeFiles
from perdure.kernel.tools.tool import Approval, ToolContext

T = TypeVar("T")

PAGE = 40_000
"""The characters that one read gives, which is within what a model is shown of one result."""
LISTED = 1000
"""The names that one listing gives, which take about as much of the window as one read."""


class _Proposal(dict[str, Any]):
    tool_id: int


class _ProposingTool(FunctionTool[..., Any]):
    """A tool that marks its arguments, so that the policy of its own `Files` can recognize them.

    A policy also sees the calls of child agents, which may have other roots.
    """

    def validate(self, arguments: Mapping[str, Any]) -> _Proposal:
        return self._marked(super().validate(arguments))

    def restore(self, fixed: Mapping[str, Any]) -> _Proposal:
        return self._marked(super().restore(fixed))

    def _marked(self, arguments: Mapping[str, Any]) -> _Proposal:
        proposal = _Proposal(arguments)
        proposal.tool_id = id(self)
        return proposal

    def made(self, action: Action) -> bool:
        return isinstance(action.arguments, _Proposal) and action.arguments.tool_id == id(self)


class Files(Augment):
    """Lets an agent read the text files under `root`, and propose changes to them.

    Args:
        writable: With False, it can only read.
        approval: An `Approval` says who must approve a plan, and by when. With False, nobody is asked.
        shared: With True, a root that is given as a path serves every tenant, and not only its first.
        expose: `.env` files that need not be hidden, as paths from the root, such as ".env.example".
        writable_git: With True, Git's own files and hooks can be changed too. Git runs those unconfined.
    """

    def __init__(
        self,
        root: FolderSource,
        *,
        writable: bool = True,
        approval: bool | Approval = True,
        trust: Trust | str = Trust.USER,
        shared: bool = False,
        expose: Sequence[PathLike] = (),
        writable_git: bool = False,
    ) -> None:
        if not (isinstance(approval, bool) or (isinstance(approval, Approval) and not approval.prompt)):
            raise ConfigError(f"Files has approval={approval!r}. Give a bool, or an Approval with no prompt.")
        self._root = Workspace(root, "Files", writable=writable, shared=shared)
        self._exposed = checked_exposed(listed(expose, "Files", "expose"), "Files")
        self._writable_git = writable_git
        self._proposing = _ProposingTool(
            self._propose,
            name="propose_changes",
            approval=approval,
            trust=trust,
            reconcile=self._reconcile,
            # Nothing can be on its way: each attempt looks for the plan's receipt under the root's lock.
            quiet=0,
        )
        self.tools = [
            FunctionTool(self._read, name="read_file", effect="read", trust=trust),
            FunctionTool(self._list, name="list_files", effect="read", trust=trust),
            *([self._proposing] if writable else []),
        ]
        # The diff must have the same addressee as the tool's own rule, or it would be a second request.
        self._approval = approval if isinstance(approval, Approval) else Approval()
        self.policies = [self.change_plan] if writable and approval else []

    async def start(self) -> None:
        """Check the root folder. Raises `ConfigError`, as it always does on Windows."""
        if sys.platform == "win32":
            raise ConfigError(
                "Files cannot keep to its root on Windows. Run this worker in WSL or a container."
            )
        self._root.check()

    async def change_plan(self, action: Action) -> Allow | Deny | Approval:
        """The policy that shows an approver a proposed change as a diff, or denies one that cannot apply."""
        # An evaluation leaves the folder alone, which has changed since. The tool still asks for approval.
        if EVALUATING.get() or not self._proposing.made(action):
            return Allow()
        try:
            steps = await self._in_root(action.meta, lambda tree: planned(tree, action.arguments["changes"]))
        except (InvalidInput, NotExecuted) as error:
            return Deny(f"The plan was not applied. {error}")
        # A prompt is trimmed, so without a last line the diff could lose white space at its end.
        total = f"{len(steps)} file{'s' * (len(steps) > 1)} to change"
        return replace(self._approval, prompt="".join(step.diff for step in steps) + total)

    async def _in_root(self, meta: RunMeta, work: Callable[[Tree], T]) -> T:
        root = await self._root.of(meta)
        runtime = await meta.host.store(RuntimeFiles)

        def locked() -> T:
            tree = Tree(root, PrivateFiles(root, runtime, self._exposed), not self._writable_git)
            with settled(tree):
                return work(tree)

        return await asyncio.to_thread(locked)

    async def _read(self, ctx: ToolContext[Any], path: str, offset: int = 0) -> str:
        """Read a text file in the workspace. The first line is not part of it, and gives its version.

        Args:
            offset: The characters to skip, for the rest of a long file.
        """
        stored = await self._in_root(ctx, lambda tree: tree.read(tree.locate(path)))
        if stored is None:
            raise InvalidInput(f"There is no file {path}. Use list_files to see what there is.")
        decoded = await asyncio.to_thread(text.readable, path, stored.data)
        more = _more(offset, PAGE, len(decoded.text), "characters")
        doubt = f"it {decoded.warning}" if decoded.is_guess else ""
        notes = "; ".join(filter(None, [f"version {version_of(stored.data)}", more, doubt]))
        return f"[{notes}]\n{decoded.text[offset : offset + PAGE]}"

    async def _list(self, ctx: ToolContext[Any], path: str = ".", offset: int = 0) -> str:
        """List a folder in the workspace. The names of folders end in a slash.

        Args:
            offset: The names to skip, for the rest of a long list.
        """
        names = await self._in_root(ctx, lambda tree: tree.names(tree.locate(path)))
        more = _more(offset, LISTED, len(names), "names")
        page = names[offset : offset + LISTED]
        if more:
            page.append(f"[{more}]")
        return "\n".join(page) or "[empty]"

    async def _propose(self, ctx: ToolContext[Any], changes: list[Change]) -> str:
        """Create, edit or delete files. Put all that belongs together in one call: all is applied, or none.

        A person may be shown the diff first. Each file keeps its encoding and line ends.
        """

        def apply(tree: Tree) -> list[Entry]:
            journal = Journal.of(tree, ctx.tenant, ctx.idempotency_key)
            return journal.applied() or journal.apply(planned(tree, changes))

        try:
            return _report(await self._in_root(ctx, apply))
        except InvalidInput as error:  # raised only while the workspace is as it was
            raise NotExecuted(str(error)) from None

    async def _reconcile(self, ctx: ToolContext[Any], changes: list[Change]) -> str:
        done = await self._in_root(
            ctx, lambda tree: Journal.of(tree, ctx.tenant, ctx.idempotency_key).applied()
        )
        if not done:
            raise NotExecuted("The plan was not applied.")
        return _report(done)


def _more(offset: int, page: int, total: int, what: str) -> str:
    if not 0 <= offset <= total:
        raise InvalidInput(f"There are {total} {what}, so give an offset from 0 to {total}.")
    return f"{total} {what} in all, so go on with offset={offset + page}" if offset + page < total else ""


def _report(entries: Sequence[Entry]) -> str:
    news = (f"{each.path}: " + (f"version {each.after}" if each.after else "deleted") for each in entries)
    return "\n".join(["Applied.", *news])
