"""The reference lists all that there is, and nothing that is gone."""

from importlib import import_module

import pytest
import typer

import perdure
from perdure.serving.cli.app import app
from tests.docs.manual import ROOT, listed


@pytest.mark.parametrize("module", ["", ".testing", ".capabilities", ".serving", ".kernel"])
def test_public_names(module):
    names = set(import_module(f"perdure{module}").__all__)
    if module:
        names -= set(perdure.__all__)
    assert listed("api.md", f"`perdure{module}`") == names


def test_public_adapters():
    folder, names = ROOT / "perdure/infrastructure", set()
    for file in folder.rglob("*.py"):
        if "__all__" in file.read_text() and file.parent.name != "serving_factory":
            module = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
            names |= {
                f"{module}.{name}" for name in import_module(f"perdure.infrastructure.{module}").__all__
            }
    assert listed("api.md", "`perdure.infrastructure`") == names


def test_the_methods_of_a_runtime_and_a_run():
    methods = {name for each in (perdure.Runtime, perdure.Run) for name in dir(each) if name[0] != "_"}
    assert {each.partition("(")[0] for each in listed("runtime.md", "Runtime")} - {
        "Runtime",
        "Run",
    } == methods


def test_settings():
    assert listed("runtime.md", "Settings") == set(perdure.Settings.model_fields)


def test_event_kinds():
    assert listed("runtime.md", "Events") == {kind.value for kind in perdure.EventKind}


def test_commands():
    commands = typer.main.get_command(app).commands
    groups = {name: each.commands for name, each in commands.items() if hasattr(each, "commands")}
    names = {*commands.keys() - groups, *(f"{name} {each}" for name in groups for each in groups[name])}
    names |= {name for name in groups if commands[name].invoke_without_command}
    usages = [usage.split() for usage in listed("command-line.md", "Command line")]
    assert {" ".join(words[: 2 if words[0] in groups else 1]) for words in usages} == names
