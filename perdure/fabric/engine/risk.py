"""What an error from a tool shows about its effect.

No list of dangerous errors can be complete, so the lists here decide only how soon a person is asked.
An error that is on none of them is still taken to have come after the effect. Clients are recognised by the
names of their classes and attributes, so that none has to be imported.
"""

import dis
import errno
import re
import traceback
from types import FrameType

from perdure.capabilities.mcp.failures import reported_failure
from perdure.fabric.engine.errors import chain
from perdure.fabric.engine.strict.own_code import is_library, package_of
from perdure.kernel.core.errors import InvalidInput, OutcomeUnknown

_LOST_REPLY_NAME = re.compile(
    "OutcomeUnknown|CancelledError|Time[d]?[Oo]ut|DeadlineExceeded|Disconnect|Reconnect|BrokenResource"
    "|Connection(Error|Closed|Lost|Reset|Failure|DoesNotExist)|(Transport|Network|Protocol)Error"
    "|IncompleteRead|BadStatusLine|ChunkedEncoding|ClientPayload|EOFError|SSL(ZeroReturn|Syscall)"
)
_NETWORK_ERRNOS = frozenset({errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTUNREACH})
# A connection failure, a statement whose completion is unknown, and a server that is shutting down.
_LOST_SQLSTATES = ("08", "40003", "57P")
# "The server has gone away", and two forms of "lost connection during query".
_LOST_MYSQL_CODES = (2006, 2013, 2055)
_LOST_GRPC_CODES = ("DEADLINE_EXCEEDED", "UNAVAILABLE", "CANCELLED", "UNKNOWN", "INTERNAL")
# A proxy's upstream timeout, and its closed connection.
_LOST_MCP_CODES = (-32001, -32000)

_RETRY_ERRORS = {("pydantic_ai", "ModelRetry"), ("langchain_core", "ToolException")}
"""By package and name: what other frameworks' tools raise to have the model correct its call."""

_STATUS_PATHS = (
    "status_code",  # openai, anthropic, azure
    "response.status_code",  # httpx, requests, slack
    "status",  # aiohttp, urllib, twilio
    "http_status",  # stripe
    "resp.status",  # google-api-python-client
)
_RAISE = dis.opmap["RAISE_VARARGS"]
_BETWEEN_US_AND_A_TOOL = re.compile(
    r"perdure\.(?!capabilities|frameworks\.openai_agents\.mcp)"  # these are tools, or speak for a server's
    r"|(anyio|asyncio|concurrent|langchain_core|pydantic_ai)\."
)


def is_lost_reply(error: BaseException) -> bool:
    """Whether a request may have arrived and its answer has not, anywhere among the error's causes."""
    stopped_abruptly = not isinstance(error, Exception | SystemExit | GeneratorExit)
    return stopped_abruptly or any(_lost_reply(each) for each in chain(error))


def is_correction(error: BaseException) -> bool:
    """Whether the tool is saying that its arguments were wrong. Ask `is_lost_reply` first."""
    if isinstance(error, BaseExceptionGroup):
        return False  # its other tasks may have taken effect
    if type(error) in (ValueError, InvalidInput) and _raised_on_purpose(error):
        return True
    if any(
        (kind.__module__.partition(".")[0], kind.__name__) in _RETRY_ERRORS for kind in type(error).__mro__
    ):
        return True
    # Only what the error was raised `from`. A tool may handle a 404, pay, and then fail on something else.
    causes = [error]
    while (cause := causes[-1].__cause__) and cause not in causes:
        causes.append(cause)
    statuses = [status for each in causes if (status := _http_status(each))]
    # 409 often means that an earlier request with this key got through.
    return bool(statuses) and 409 not in statuses


def _lost_reply(error: BaseException) -> bool:
    names = [kind.__name__ for kind in type(error).__mro__]
    if any(_LOST_REPLY_NAME.search(name) for name in names):
        return True
    if isinstance(error, OSError) and error.errno in _NETWORK_ERRNOS:
        return True
    if (status := _http_status(error)) and (status == 408 or status >= 500):  # a timeout, or a server's error
        return True
    if "CalledProcessError" in names:
        returncode = _read(error, "returncode")
        return isinstance(returncode, int) and returncode < 0  # killed by a signal
    if "RpcError" in names:
        code = _read(error, "code")
        return callable(code) and _read(code(), "name") in _LOST_GRPC_CODES
    if "ToolException" in names:  # LangChain gives an MCP server's failure only in words
        return isinstance(reported_failure(str(error)), OutcomeUnknown)
    if "MCPError" in names or "McpError" in names:
        return _read(error, "error.code") in _LOST_MCP_CODES
    return _lost_database(error, names)


def _lost_database(error: BaseException, names: list[str]) -> bool:
    if sqlstate := _read(error, "sqlstate") or _read(error, "pgcode"):
        return str(sqlstate).startswith(_LOST_SQLSTATES)
    if "OperationalError" not in names and "InterfaceError" not in names:
        return False
    if type(error).__module__.startswith(("psycopg", "asyncpg", "pg8000")):
        return True  # PostgreSQL gives a SQLSTATE with every error that it reports itself
    return any(code in _LOST_MYSQL_CODES for code in error.args[:1] if isinstance(code, int))


def _http_status(error: BaseException) -> int | None:
    found = [_read(error, path) for path in _STATUS_PATHS]
    if isinstance(response := _read(error, "response"), dict):  # botocore
        found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    if type(error).__module__.startswith("google."):
        found.append(_read(error, "code"))
    return next((each for each in found if isinstance(each, int) and 400 <= each <= 599), None)


def _read(thing: object, path: str) -> object:
    """An attribute, or None. Some clients' attributes are properties that raise."""
    try:
        for name in path.split("."):
            thing = getattr(thing, name)
    except Exception:
        return None
    return thing


def _raised_on_purpose(error: BaseException) -> bool:
    """Whether a `raise` in the tool's own code made it. `int("x")` after a payment raises ValueError too."""
    if error.__cause__ or (error.__context__ and not error.__suppress_context__):
        return False
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_code.co_code[last.tb_lasti] != _RAISE:
        return False
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    of_the_tool = [frame for frame in frames if not _BETWEEN_US_AND_A_TOOL.match(_module(frame))]
    if not of_the_tool:
        return False
    if _package(last.tb_frame) == "perdure":
        return any(_package(frame) == "perdure" for frame in of_the_tool)
    # An application may be installed among the libraries, so the tool's own package always counts.
    in_a_library = is_library(last.tb_frame.f_code.co_filename)
    return not in_a_library or _package(last.tb_frame) == _package(of_the_tool[0])


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _package(frame: FrameType) -> str:
    return package_of(frame.f_globals)
