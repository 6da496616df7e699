"""`perdure init`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from perdure.kernel.core.errors import ConfigError, InvalidInput
from perdure.serving.cli.terminal import out, styled

_VARIABLES = {
    "anthropic": ["ANTHROPIC_API_KEY"],
    "openai": ["OPENAI_API_KEY"],
    "openai-compatible": ["OPENAI_COMPATIBLE_BASE_URL"],
    "ollama": ["OLLAMA_HOST"],
    "azure": ["AZURE_OPENAI_ENDPOINT"],
    "bedrock": ["AWS_REGION"],
    "vertex": ["GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"],
    "gemini": ["GEMINI_API_KEY"],
    "openrouter": ["OPENROUTER_API_KEY"],
}

_STARTER = """\
# Settings go here, above the first table.
# url = "${DATABASE_URL}"

[defaults]
model = MODEL
budget = { steps = 30 }

[agents.assistant]
description = "A personal assistant."
instructions = "Be brief. Remember what the user tells you about themselves."
# mcp = ["tracker"]

[agents.assistant.augments]
memories = true
tasks = true
# files = { root = "workspace" }

# [mcp.tracker]
# url = "https://tracker.example/mcp"
# headers = { Authorization = "Bearer ${TRACKER_TOKEN}" }

# [channels.telegram]
# token = "${TELEGRAM_TOKEN}"
# users = { 123456789 = "owner" }

# With --profile production, these keys replace those above.
[profiles.production]
url = "${DATABASE_URL}"
"""


def init(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="By default the working folder.")] = Path(),
    model: Annotated[
        str, typer.Option(metavar="PROVIDER:NAME", help="The assistant's model.")
    ] = "anthropic:claude-sonnet-5-5",
) -> None:
    """Write a perdure.toml that declares an assistant, and a .env for its key. No file is overwritten."""
    provider, _, name = model.partition(":")
    if provider not in _VARIABLES or not name.strip() or not name.isprintable():
        raise InvalidInput(f"--model is {model!r}. Write provider:name, with one of {', '.join(_VARIABLES)}.")
    is_foundry = provider == "azure" and "claude" in name.lower()
    variables = ["ANTHROPIC_FOUNDRY_BASE_URL"] if is_foundry else _VARIABLES[provider]
    blanks = "".join(f"{variable}=\n" for variable in variables)
    files = [
        ("perdure.toml", _STARTER.replace("MODEL", json.dumps(model, ensure_ascii=False)), 0o666),
        (".env", f"# Keep this file out of version control.\n{blanks}", 0o600),
        (".gitignore", ".env\n.perdure/\n", 0o666),
    ]
    for file, text, mode in files:
        if _create(folder / file, text, mode):
            out.say(f"Wrote {folder / file}.")
        else:
            advice = " See that it lists .env and .perdure/." if file == ".gitignore" else ""
            out.say(f"Kept {folder / file}, which was already there.{advice}")
    unset = [variable for variable in variables if provider != "ollama" and not os.environ.get(variable)]
    first = f"Set {' and '.join(unset)} in .env. Then" if unset else "Now"
    where = "" if folder == Path() else f", in {folder}"
    out.say(f"{first} try{where}:\n  ", styled('perdure run "Hello"', "cyan"))


def _create(path: Path, text: str, mode: int) -> bool:
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "w", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        return False
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}. Name another folder.") from None
    return True
