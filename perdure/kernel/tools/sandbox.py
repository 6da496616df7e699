"""Where a model's shell commands run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

PRIVATE = ".perdure"
"""The folder in a root that holds the default database and change plans, and that no agent may see."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Confinement:
    """What a command may reach and use. Paths are absolute, and `memory` and `output` are in bytes."""

    writable: bool
    readable: Sequence[str]
    env: Mapping[str, str]
    seconds: float
    memory: int
    processes: int
    output: int
    hidden: Sequence[str] = ()
    """Files and folders under the root that the command may not see. They need not exist."""
    hidden_elsewhere: Sequence[str] = ()
    """As `hidden`, but outside the root. They matter if they are in `readable` or among the programs."""
    read_only: Sequence[str] = ()
    """Paths under the root that the command may not change or move.

    A sandbox that sees to this says so with an attribute `keeps_read_only`. Any other gets them in `hidden`.
    """


@dataclass(frozen=True, slots=True)
class RuntimeFiles:
    """Where a runtime keeps its data on this machine, which no agent may see. They need not exist."""

    files: Sequence[str] = ()
    folders: Sequence[str] = ()


@dataclass(frozen=True, slots=True)
class CommandResult:
    """`output` has both streams. If a limit ended the command, `stopped` says which."""

    code: int
    output: str
    stopped: str = ""


class Sandbox(Protocol):
    """Runs `Shell`'s commands apart from the host. Implement it to use a container or a VM of your own."""

    async def run(self, command: str, root: str, within: Confinement) -> CommandResult:
        """Run the command in `root`, with no network, and none of the host's environment or users' files.

        None of its processes outlives the call, even a cancelled one.
        """


class NoSandbox(Sandbox, Protocol):
    """Runs commands within the limits and without the environment, but with all of this process's access."""
