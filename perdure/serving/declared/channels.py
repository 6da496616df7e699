"""From declarations to channels."""

from collections.abc import Sequence

from perdure.infrastructure.serving_factory import ConfigFile, Settings
from perdure.serving.channels.protocol import Channel
from perdure.serving.channels.telegram import Telegram
from perdure.serving.declared import schema
from perdure.serving.declared.team import check_name, errors_located


def declared_channels(agents: Sequence[str]) -> list[Channel]:
    """The channels of perdure.toml. One that names no agent gets the first of `agents`, which are served."""
    file = ConfigFile()
    values = file.expanded({"channels": file.values.get("channels", {})})
    if not (declared := file.checked(schema.Served, values, Settings.model_fields).channels.telegram):
        return []
    options = {"agent": agents[0], **declared.given()}
    with errors_located(file, ("channels", "telegram", "agent")):
        check_name(options["agent"], agents, "agents served")
    with errors_located(file, ("channels", "telegram")):
        return [Telegram(**options)]
