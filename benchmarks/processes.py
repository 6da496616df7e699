"""The fresh process in which a sample is taken."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.sample import DATABASE, Figures

ROOT = Path(__file__).parents[1]
TIMEOUT = 120
UNTRACED = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "PYDANTIC_AI_NO_BANNER": "1"}
"""Tracing that the shell has turned on would slow a peer, and send its runs off the machine."""


def start(target: str, *arguments: str, **variables: str) -> "subprocess.Popen[bytes]":
    python = sys.executable if target.startswith(("perdure", "bare")) else peers.python()
    # Settings stay at their defaults, and bytecode is cached as it is in an installed package.
    unwanted = ("PERDURE_", "PYTHONDONTWRITEBYTECODE")
    ambient = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
    env = ambient | UNTRACED | variables
    return subprocess.Popen([python, *arguments], cwd=ROOT, env=env, stdout=subprocess.PIPE)


def command(function: str, **arguments: Any) -> list[str]:
    return ["-m", "benchmarks.sample", *function.rsplit(".", 1), json.dumps(arguments)]


def figures(target: str, arguments: list[str], database: str = "") -> Figures | None:
    """What the process printed last, or None if it failed or took too long."""
    with start(target, *arguments, **{DATABASE: database}) as process:
        try:
            output, _ = process.communicate(timeout=TIMEOUT)
        except subprocess.TimeoutExpired:
            return None
        finally:
            process.kill()
    return None if process.returncode else json.loads(output.splitlines()[-1])
