"""What a recording holds, and its file.

People read these files, edit them and keep them for years. So a field that is at its default is left out, and
a field that is not known is refused: a misspelt `result` would otherwise pass for a result of None.
Users' values are JSON, with the codec's tags for what JSON lacks, as in `{"$decimal": "19.90"}`.
"""

import json
import os
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, PrivateAttr, ValidationError

from perdure.agents.values import explain
from perdure.kernel.core.errors import InvalidInput
from perdure.kernel.core.identity import DEFAULT_TENANT, Trust
from perdure.kernel.core.options import MAX_SECONDS

FORMAT = 1
MAX_FILE_BYTES = 256 * 2**20
"""A file is read whole. This is several times the most that `record` takes, to allow for indentation."""

Seconds = Annotated[float, Field(ge=0, le=MAX_SECONDS)]
PathLike = str | os.PathLike[str]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class RecordedError(_Strict):
    type: str
    """The class of a tool's error, or the code of a run's."""
    message: str = ""


class RecordedApproval(_Strict):
    outcome: Literal["approved", "denied", "expired", "withdrawn"]
    by: str = "owner"
    reason: str = ""
    arguments: dict[str, Any] | None = None
    """The arguments as the approver changed them."""
    seconds: Seconds = 0


class RecordedCall(_Strict):
    """Something that a run asked of the outside, and what it got."""

    kind: Literal["tool", "child", "question", "signal", "publish"] = "tool"
    name: str = Field(min_length=1)
    arguments: dict[str, Any] = {}
    step: int = 0
    """Calls of one step were made together, so their order means nothing."""
    approvals: list[RecordedApproval] = []
    refused: bool = False
    """It did not run, as a rule, a person or its own signature said no."""
    answered: bool = True
    """False if the run stopped waiting before there was a result."""
    result: Any = None
    error: RecordedError | None = None
    seconds: Seconds = 0
    run: str | None = None
    """For a child: its id."""

    def __str__(self) -> str:
        pairs = (f"{name}={json.dumps(each, ensure_ascii=False)}" for name, each in self.arguments.items())
        lead = "signal " if self.kind == "signal" else "publish " if self.kind == "publish" else ""
        marks: list[str] = [each.outcome for each in self.approvals] or ["refused"] * self.refused
        return f"{lead}{self.name}({', '.join(pairs)})" + (f" [{', '.join(marks)}]" if marks else "")


class RecordedToolUse(_Strict):
    name: str
    arguments: dict[str, Any] = {}


class RecordedMessage(_Strict):
    """An earlier message of the thread. The results of a reply's calls follow it, in the calls' order."""

    role: Literal["user", "assistant", "tool"]
    content: Any = ""
    """Text, or a list of texts, images and files."""
    calls: list[RecordedToolUse] = []
    is_error: bool = False


class RecordedSteering(_Strict):
    step: int = Field(ge=1)
    input: Any


class RecordedValues(_Strict):
    """What the body got from `ctx.now()`, `ctx.random()` and `ctx.uuid()`, in order."""

    now: list[Annotated[float, Field(ge=1, le=1e11)]] = []
    random: list[Annotated[float, Field(ge=0, lt=1)]] = []
    uuid: list[Annotated[str, Field(pattern=r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$")]] = []


class RecordedUsage(_Strict):
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = 0


class RecordedCaller(_Strict):
    id: str = "owner"
    trust: Trust = Trust.OWNER
    roles: list[str] = []


class RecordedRun(_Strict):
    """One run of the tree. `usage` includes its children's, and `steps` counts its own model calls."""

    id: str
    agent: str
    thread: str | None = None
    earlier: list[RecordedMessage] = []
    speaker: str | None = None
    """The agent to which the thread had been handed."""
    memory: dict[str, str] = {}
    context: str = ""
    input: Any = None
    steering: list[RecordedSteering] = []
    calls: list[RecordedCall] = []
    status: Literal["completed", "failed", "cancelled", "unfinished"]
    output: Any = None
    error: RecordedError | None = None
    steps: int = 0
    usage: RecordedUsage = Field(default_factory=RecordedUsage)
    values: RecordedValues = Field(default_factory=RecordedValues)


class Recording(RecordedRun):
    """An ended run and all beneath it, as a test case."""

    format: Literal[1]
    started_at: AwareDatetime = datetime(2026, 1, 1, tzinfo=UTC)
    cancelled_after: Seconds | None = None
    tenant: str = DEFAULT_TENANT
    caller: RecordedCaller = Field(default_factory=RecordedCaller)
    metadata: dict[str, Any] = {}
    budget: dict[Literal["steps", "tokens", "cost", "seconds", "children"], int | float] = {}
    in_group: bool = False
    topic: str | None = None
    children: list[RecordedRun] = []
    _path: str = PrivateAttr("")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recording) and vars(self) == vars(other)  # wherever each came from

    @property
    def name(self) -> str:
        """Its file if it was loaded from one, and otherwise its run's id."""
        return self._path or self.id

    @property
    def runs(self) -> list[RecordedRun]:
        """The recorded run, and then its children."""
        return [self, *self.children]

    @property
    def total_steps(self) -> int:
        """The model calls of the run and its children together."""
        return sum(run.steps for run in self.runs)

    def document(self) -> dict[str, Any]:
        """What the file holds, as JSON data."""
        # pydantic's JSON mode would refuse lone surrogates. All but the time is JSON data already.
        data = self.model_dump(exclude_defaults=True)
        return {"format": FORMAT, **data, "started_at": self.started_at.isoformat()}

    def save(self, path: PathLike) -> None:
        """Write it as JSON, making the folder if need be."""
        text = json.dumps(self.document(), indent=2, ensure_ascii=False) + "\n"
        try:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            # A lone surrogate becomes the very escape that JSON has for it.
            Path(path).write_bytes(text.encode("utf-8", "backslashreplace"))
        except OSError as error:
            raise InvalidInput(f"The recording cannot be saved as {path}: {error.strerror}.") from None

    @classmethod
    def load(cls, path: PathLike) -> "Recording":
        """Read a file that `save` wrote, or that a person has edited. Raises `InvalidInput`."""
        try:
            recording = cls._from_data(_parsed(Path(path)))
        except InvalidInput as error:
            raise InvalidInput(f"The recording {path} {error}") from None
        recording._path = os.fspath(path)
        return recording

    @classmethod
    def _from_data(cls, data: Any) -> "Recording":
        if not isinstance(data, dict) or "format" not in data:
            raise InvalidInput(
                'is no object with a "format". Make one with `perdure record`, a run to a file.'
            )
        if isinstance(data["format"], int) and data["format"] != FORMAT:
            raise InvalidInput(
                f"has the format {data['format']!r:.20}, and this release reads {FORMAT}. Record it again."
            )
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidInput(f"has a wrong field. {explain(error)}") from None


def _parsed(path: Path) -> Any:
    """The file's JSON. An error's message is the rest of a sentence about the file."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"cannot be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise InvalidInput(f"is over {MAX_FILE_BYTES // 2**20} MB. Record a smaller run.")
    if not data.strip():
        raise InvalidInput("is empty. Record the run again.")
    try:
        # Given bytes, this reads any form of Unicode, with or without a byte order mark.
        return json.loads(data, object_pairs_hook=_without_repeats, parse_constant=_no_constant)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"is not UTF-8, at line {line}. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        found = error.doc[error.pos : error.pos + 12].partition("\n")[0] or "an end"
        raise InvalidInput(
            f"is not JSON, at line {error.lineno}, column {error.colno}, where it has {found!r}. "
            "JSON has straight double quotes, no comments, and no comma after the last item."
        ) from None
    except InvalidInput:
        raise
    except (ValueError, RecursionError):
        raise InvalidInput("has a number that is too long, or is nested too deeply.") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise InvalidInput(f"has the key {name!r:.80} twice in one object. Keep one.")
    return fields


def _no_constant(name: str) -> NoReturn:
    raise InvalidInput(f'has {name}, which JSON lacks. Write it as {{"$float": "{name}"}}.')
