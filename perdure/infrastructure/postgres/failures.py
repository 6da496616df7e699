"""Whether waiting can mend an error of the server, or of a pooler in front of it.

The server's SQLSTATE says so. A pooler's does not: PgBouncer gives 08P01 for a wrong password and for a lost
server alike, and Supavisor and Neon's proxy give XX000. So a pooler's error counts as an outage, unless its
words show that it is about the URL.
"""

import re

import asyncpg

# Connection, resources, operator intervention, system error, an idle transaction ended, and a lost race.
_PASSING = ("08", "53", "57", "58", "25P03", "40")
# Among those: a message that breaks the protocol, a limit in the settings, and a missing file.
_LASTING = ("08P01", "53400", "58P01")

_WRONG_URL = re.compile(
    "authentication failed|wrong password|no such (database|user)|(tenant|user)\\b.* not found"
    "|unsupported startup parameter|endpoint id is not specified|ssl (connection is )?required",
    re.IGNORECASE,
)


def _is_from_pooler(error: Exception) -> bool:
    """The server names the line of its source that raised an error, and a pooler does not."""
    return (
        isinstance(error, asyncpg.PostgresError)
        and error.sqlstate in ("08P01", "XX000")
        and not getattr(error, "server_source_filename", None)
    )


def remedy(error: Exception) -> str | None:
    """What an operator must do, if the error looks like an outage and is none."""
    if "rejected SSL" in str(error):
        return "Turn TLS on at the server, or on a network that you trust, use sslmode=disable."
    if isinstance(error, asyncpg.OutOfMemoryError) and "max_locks_per_transaction" in str(error):
        return "Raise the server's max_locks_per_transaction."
    # While PgBouncer cannot log in to the server itself, it repeats the server's words as a "cached error".
    if _is_from_pooler(error) and _WRONG_URL.search(str(error)) and "cached error" not in str(error):
        return "Check the URL's user, password, database and options."
    return None


def may_pass(error: Exception) -> bool:
    if not isinstance(error, asyncpg.PostgresError):
        return not isinstance(error, ValueError)  # which is how asyncpg refuses an argument
    state = error.sqlstate or "08"
    return _is_from_pooler(error) or (state.startswith(_PASSING) and state not in _LASTING)
