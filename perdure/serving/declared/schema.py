"""What `perdure.toml` may declare. A key that is left out is not passed on, so its default is Python's."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")
Trust = Literal["owner", "user", "public"]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    def given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


def _switch(value: Any) -> Any:
    return {} if value is True else None if value is False else value


def _numbered(value: Any) -> Any:
    return {str(number): each for number, each in enumerate(value, 1)} if isinstance(value, list) else value


Switch = Annotated[T | None, BeforeValidator(_switch)]


class Models(Table):
    tiers: Annotated[dict[str, str], BeforeValidator(_numbered)]
    fallbacks: list[str] = []


def _one_tier(value: Any) -> Any:
    return {"tiers": [value]} if isinstance(value, str) else value


class Options(Table):
    max_tokens: int | None = Field(default=None, ge=1)
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    effort: str | None = None
    cache: bool | None = None
    extra: dict[str, Any] | None = None


class Budget(Table):
    steps: int | None = None
    tokens: int | None = None
    cost: float | None = None
    seconds: float | None = None
    children: int | None = None


class Retries(Table):
    attempts: int | None = None
    initial: float | None = None
    factor: float | None = None
    max: float | None = None


class Context(Table):
    window: int | None = None
    result: int | None = None
    blocks: int | None = None


class Memories(Table):
    in_groups: bool | None = None
    embedder: str | None = None
    limit: int | None = None
    offer: int | None = None
    half_life: float | None = None
    min_similarity: float | None = None


class Skills(Table):
    path: str
    trust: Trust | None = None


class Knowledge(Skills):
    name: str | None = None
    embedder: str | None = None
    limit: int | None = None


class Graph(Table):
    shared: str | None = None
    in_groups: bool | None = None


class Files(Table):
    root: str
    writable: bool | None = None
    shared: bool | None = None
    expose: list[str] | None = None
    writable_git: bool | None = None
    approval: bool | None = None
    trust: Trust | None = None


class Shell(Files):
    readable: list[str] | None = None
    env: dict[str, str] | None = None
    timeout: float | None = None
    memory: int | None = None
    processes: int | None = None
    output: int | None = None
    sandbox: Literal[False] | None = None


class Chains(Table):
    seconds: float | None = None
    memory: int | None = None
    calls: int | None = None


class Cron(Table):
    limit: int | None = None
    min_interval: float | None = None


class Augments(Table):
    """Each is the class of `perdure.capabilities` that has its name."""

    memories: Switch[Memories] = None
    knowledge: Switch[Knowledge] = None
    skills: Switch[Skills] = None
    graph: Switch[Graph] = None
    tasks: Switch[Table] = None
    files: Switch[Files] = None
    shell: Switch[Shell] = None
    chains: Switch[Chains] = None
    cron: Switch[Cron] = None


def _flag_or_names(value: Any) -> Any:
    if isinstance(value, bool) or (isinstance(value, list) and all(isinstance(each, str) for each in value)):
        return value
    raise ValueError("give true, false or a list of tools' names")


class Server(Table):
    file: str | None = None
    """An `mcpServers` file that has a server of this table's name."""
    command: list[str] | None = None
    env: dict[str, str] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] | None = None
    sse: bool | None = None
    oauth: bool | dict[str, Any] | None = None
    allow: list[str] | None = None
    exclude: list[str] | None = None
    prefix: str | None = None
    questions: bool | None = None
    effects: dict[str, Literal["read", "idempotent", "once"]] | None = None
    trust_hints: bool | None = None
    approval: Annotated[bool | list[str] | None, BeforeValidator(_flag_or_names)] = None
    trust: Trust | None = None
    timeout: float | None = None


class A2A(Table):
    url: str
    name: str | None = None
    description: str | None = None
    headers: dict[str, str] | None = None
    approval: bool | None = None
    trust: Trust | None = None
    timeout: float | None = None
    retries: int | None = None


class Role(Table):
    instructions: str = ""
    tools: list[str] = []
    mcp: list[str] = []
    a2a: list[str] = []
    augments: Augments = Augments()


class Agent(Role):
    model: Annotated[Models | None, BeforeValidator(_one_tier)] = None
    description: str = ""
    persona: str = ""
    memory: str = ""
    omit: list[str] = []
    roles: list[str] = []
    handoffs: list[str] = []
    options: Options = Options()
    budget: Budget = Budget()
    retries: Retries = Retries()
    context: Context = Context()
    concurrency: int | None = Field(default=None, ge=1)


class Declarations(Table):
    defaults: Agent = Agent()
    roles: dict[str, Role] = {}
    mcp: dict[str, Server] = {}
    a2a: dict[str, A2A] = {}
    agents: dict[str, Agent] = {}


class Telegram(Table):
    token: str = Field(repr=False)
    users: dict[str, Trust]
    agent: str | None = None
    groups: list[int] | None = None
    tenant: str | None = None
    base_url: str | None = None


class Channels(Table):
    telegram: Switch[Telegram] = None


class Served(Table):
    channels: Channels = Channels()
