"""The kernel is types alone: it imports only the standard library and itself, and does no I/O."""

import ast
import importlib
import subprocess
import sys
from enum import Enum
from pathlib import Path
from types import ModuleType
from typing import is_typeddict

import pytest

import perdure.kernel

KERNEL = Path(perdure.kernel.__file__).parent
FILES = sorted(KERNEL.rglob("*.py"))

# The parts of the standard library that cannot reach outside the process.
PURE_MODULES = {
    "collections",
    "contextlib",
    "dataclasses",
    "datetime",
    "decimal",
    "enum",
    "functools",
    "itertools",
    "hashlib",
    "math",
    "re",
    "shlex",
    "typing",
    "urllib.parse",
    "uuid",
}
IMPURE_BUILTINS = {"open", "print", "input", "breakpoint", "eval", "exec", "__import__"}
CLOCK_READINGS = {"now", "utcnow", "today"}
# The checks that the dataclasses make of their fields, and the pure functions that adapters share with
# layers that they cannot import.
MAY_HOLD_FUNCTIONS = {
    "perdure.kernel.core.commands",
    "perdure.kernel.core.decimals",
    "perdure.kernel.core.identity",
    "perdure.kernel.core.options",
    "perdure.kernel.core.schemas",
    "perdure.kernel.core.secrets",
    "perdure.kernel.runtime.erasure",
    "perdure.kernel.storage.codec",
}


def foreign_imports(source):
    names = []
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
            node.body = [each for each in node.body if ast.unparse(each) != "import typing_extensions"]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append("." * node.level + (node.module or ""))
    return [
        name
        for name in names
        if PURE_MODULES.isdisjoint([name, name.split(".")[0]])
        and not f"{name}.".startswith("perdure.kernel.")
    ]


def impure_names(source):
    tree = ast.parse(source)
    loaded = [node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Load]
    called = [getattr(node.func, "attr", "") for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return sorted(IMPURE_BUILTINS.intersection(loaded) | CLOCK_READINGS.intersection(called))


def belongs(thing):
    if not isinstance(thing, type):
        return thing.__module__ in MAY_HOLD_FUNCTIONS
    if issubclass(thing, BaseException):  # it cannot be frozen, as `contextlib` sets its traceback
        return True
    if "__dataclass_params__" in vars(thing):
        return thing.__dataclass_params__.frozen
    return getattr(thing, "_is_protocol", False) or is_typeddict(thing) or issubclass(thing, Enum)


def strays(module):
    """What the module defines that is no Protocol, frozen dataclass, enum, error or constant."""
    return [
        name
        for name, thing in vars(module).items()
        if not name.startswith("__")
        and (
            isinstance(thing, list | dict | set)
            or (
                callable(thing) and getattr(thing, "__module__", "") == module.__name__ and not belongs(thing)
            )
        )
    ]


def module_name(file):
    return ".".join(file.relative_to(KERNEL.parents[1]).with_suffix("").parts).removesuffix(".__init__")


@pytest.mark.parametrize("file", FILES, ids=module_name)
class TestEveryModule:
    def test_imports_only_the_kernel_and_pure_parts_of_the_standard_library(self, file):
        assert foreign_imports(file.read_text("utf-8")) == []

    def test_does_no_io_and_reads_no_clock(self, file):
        assert impure_names(file.read_text("utf-8")) == []

    def test_holds_only_protocols_frozen_dataclasses_enums_and_errors(self, file):
        assert strays(importlib.import_module(module_name(file))) == []


ALONE = """
import importlib, sys, types
package = sys.modules["perdure"] = types.ModuleType("perdure")
package.__path__ = [sys.argv[1]]
for name in sys.argv[2:]:
    importlib.import_module(name)
print(*sorted({name.split(".")[0] for name in sys.modules} - sys.stdlib_module_names))
"""


def test_the_kernel_loads_with_no_package_installed():
    command = [sys.executable, "-I", "-S", "-c", ALONE, KERNEL.parent, *map(module_name, FILES)]
    assert subprocess.check_output(command, text=True).split() == ["__main__", "perdure"]


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("import pydantic", "pydantic"),
        ("import math, os.path", "os.path"),
        ("def f():\n  from socket import socket", "socket"),
        ("from perdure.fabric import store", "perdure.fabric"),
        ("from perdure import Agent", "perdure"),
        ("import perdure.kernel_extras", "perdure.kernel_extras"),
        ("from ... import fabric", "..."),
    ],
)
def test_a_foreign_import_is_caught(source, found):
    assert foreign_imports(source) == [found]


@pytest.mark.parametrize(
    ("source", "found"), [("def f(): open('x')", "open"), ("say = print", "print"), ("datetime.now()", "now")]
)
def test_io_is_caught(source, found):
    assert impure_names(source) == [found]


@pytest.mark.parametrize(
    "source",
    [
        "class stray: ...",
        "@dataclass\nclass stray: ...",
        "class Port(Protocol): ...\nclass stray(Port): ...",
        "@dataclass(frozen=True)\nclass Value: ...\nclass stray(Value): ...",
        "def stray(): ...",
        "stray = {}",
    ],
)
def test_a_stray_definition_is_caught(source):
    module = ModuleType("sample")
    exec(f"from dataclasses import dataclass\nfrom typing import Protocol\n{source}", vars(module))
    assert strays(module) == ["stray"]
