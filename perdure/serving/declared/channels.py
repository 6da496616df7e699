"""From declarations to channels."""

from collections.abc import Sequence

from perdure.infrastructure.serving_factory import ConfigFile, Settings
from perdure.serving.channels.protocol import Channel
from perdure.serving.declared import schema
from perdure.serving.declared.team import blamed, check_name


def declared_channels(agents: Sequence[str]) -> list[Channel]:
    """`agents` are those that are served. A channel that names none gets the first."""
    file = ConfigFile()
    values = file.expanded({"channels": file.values.get("channels", {})})
    if not (declared := file.checked(schema.Served, values, Settings.model_fields).channels.telegram):
        return []
    from perdure.serving import Telegram

    options = {"agent": agents[0], **declared.given()}
    with blamed(file, ("channels", "telegram", "agent")):
        check_name(options["agent"], agents, "agents served")
    with blamed(file, ("channels", "telegram")):
        return [Telegram(**options)]
