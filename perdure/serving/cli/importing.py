"""Importing the user's file or module, with errors that point at their line."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType

from perdure.agents.redaction import redacted
from perdure.infrastructure.serving_factory import nearest
from perdure.kernel.core.errors import ConfigError

FORMS = "file.py, file.py:attribute, module:attribute or a name from perdure.toml"


def imported(source: str, declared: Collection[str], folder: Path) -> ModuleType:
    """Import a file or module, looking in `folder` first.

    `declared` are the agents of perdure.toml, for one of which a missing module may be a slip.
    """
    if source.endswith(".py"):
        if not os.path.isfile(folder / source):
            raise ConfigError(f"There is no file {source}. Name an agent as {FORMS}.")
        return _explained(source, declared, lambda: _import_file((folder / source).resolve()))
    if not all(part.isidentifier() for part in source.split(".")):
        raise ConfigError(f"{source!r} is no Python file or module. Name an agent as {FORMS}.")
    _search_first(folder.resolve())
    return _explained(source, declared, lambda: importlib.import_module(source))


def _search_first(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))


def _import_file(path: Path) -> ModuleType:
    _search_first(path.parent)
    # Under its own name, a neighbour that imports it gets the same agents. That name may be taken.
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explained(source: str, declared: Collection[str], load: Callable[[], ModuleType]) -> ModuleType:
    """Call `load`, and turn whatever the user's code raises into a `ConfigError` with its line."""
    try:
        return load()
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            if declared:
                advice = nearest(source, declared, "declared agents")
                raise ConfigError(f"There is no agent or module {source}. {advice}") from None
            raise ConfigError(f"There is no module {source}. Name an agent as {FORMS}.") from None
        problem = f"{type(error).__name__}: {redacted(error)}"
        raise ConfigError(f"{source} could not be imported{_place(error)}. {problem}") from None


def _place(error: BaseException) -> str:
    """The innermost statement at the top of a module, which is the user's line rather than a library's."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    return f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
