"""Tells the user's own code from Python's, Perdure's and the installed libraries'."""

import sysconfig
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

_NOT_THE_USERS = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[3])


def package_of(module_globals: dict[str, Any]) -> str:
    return str(module_globals.get("__name__")).partition(".")[0]


def is_own(code: CodeType, module_globals: dict[str, Any], home: str) -> bool:
    """`home` is the package of the workflow, which is the user's even when it is installed."""
    if code.co_filename == "<string>" and code.co_name == "__init__":
        return False  # `dataclasses` wrote it
    return package_of(module_globals) == home != "perdure" or not is_library(code.co_filename)


@lru_cache(maxsize=4096)  # more files than an application runs
def is_library(filename: str) -> bool:
    path = Path(filename)
    return (
        filename.startswith("<frozen ")
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(path.is_relative_to(folder) for folder in _NOT_THE_USERS)
    )
