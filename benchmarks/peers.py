"""The peers' own virtual environment, which keeps them out of the project's dependencies."""

import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from benchmarks.results import PYTHON

REQUIREMENTS = Path(__file__).with_name("requirements.txt")
VENV = Path(__file__).with_name(f".venv-{PYTHON}")


@cache
def python() -> Path:
    """Its interpreter. The environment is made on first use, and updated when the requirements change."""
    interpreter, installed = VENV / "bin" / "python", VENV / "installed.txt"
    if not installed.exists() or installed.read_bytes() != REQUIREMENTS.read_bytes():
        print(f"Installing the peers in {VENV}", file=sys.stderr)
        uv = shutil.which("uv")
        if not uv or not interpreter.exists():
            subprocess.run(
                [sys.executable, "-m", "venv", *(["--without-pip"] if uv else []), VENV], check=True
            )
        install = (
            [uv, "pip", "install", "--python", interpreter] if uv else [interpreter, "-m", "pip", "install"]
        )
        subprocess.run([*install, "--quiet", "-r", REQUIREMENTS], check=True, stdout=sys.stderr)
        shutil.copy(REQUIREMENTS, installed)
    return interpreter
