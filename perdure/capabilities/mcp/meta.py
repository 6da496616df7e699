"""Names that Perdure's MCP server and client share. Most are entries of `_meta`, for what MCP lacks."""

SERVER_NAME = "perdure"
"""How the server introduces itself. Our client sends these entries to no other."""

TASKS = "io.modelcontextprotocol/tasks"
"""The extension by which a server may answer a call with a task."""

# In a call.
ID = "perdure/id"
"""A key that makes the call safe to send again: the same key gives the same run."""
RETRY = "perdure/retry"
"""True if the key is to give a new run once its last has failed or been cancelled."""
USER = "perdure/user"
"""Tells apart the people who share a client's token, so that each has their own runs and threads."""

# In a result. Each holds the run's id.
UNFINISHED = "perdure/unfinished"
"""The result is not the run's output, as the run goes on."""
FAILED = "perdure/failed"
"""The run has failed or been cancelled, and may have done a part of its work."""

# In a form.
FOR_OWNERS = "perdure/forOwners"
"""True if the request is the owners' to settle. The client is asked only because its token is an owner's."""
