"""The package's names are loaded when they are first used."""

import ast
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import perdure


def test_each_export_is_the_object_that_type_checkers_see() -> None:
    declared = {
        alias.name: getattr(import_module(node.module), alias.name)
        for node in ast.walk(ast.parse(Path(perdure.__file__).read_text()))
        if isinstance(node, ast.ImportFrom) and node.module and node.module.startswith("perdure.")
        for alias in node.names
    }
    assert sorted(declared) == sorted(perdure.__all__)
    assert [name for name, value in declared.items() if getattr(perdure, name) is not value] == []


def test_an_unknown_name_is_an_attribute_error() -> None:
    with pytest.raises(AttributeError, match="Agnet"):
        _ = perdure.Agnet


@pytest.mark.slow
def test_defining_an_agent_does_not_load_the_engine() -> None:
    code = "import sys; from perdure import Agent, tool, workflow; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "perdure.agents.agent" in loaded
    assert [name for name in loaded if name.startswith(("perdure.fabric", "perdure.infrastructure"))] == []
