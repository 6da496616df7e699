"""Editors and the API reference show docstrings, so every public name has one."""

import ast
import inspect
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

from perdure.infrastructure import providers
from perdure.infrastructure.providers.model import StreamingModel

MODULES = ["perdure", "perdure.capabilities", "perdure.testing", "perdure.serving", "perdure.kernel"]
EXEMPT = {"TaskStatus"}
"""Its docstring would be sent to models, in a tool's schema."""


def exported():
    for module in map(import_module, MODULES):
        yield from (getattr(module, name) for name in module.__all__)
    for found in iter_modules(providers.__path__, f"{providers.__name__}."):
        for _, value in inspect.getmembers(import_module(found.name), inspect.isclass):
            if issubclass(value, StreamingModel) and not value.__name__.startswith("_"):
                yield value


def with_methods(value):
    yield value
    for owner in getattr(value, "__mro__", ()):
        for name, member in vars(owner).items():
            if name.startswith(("_", "test_")):  # a conformance test's name is its description
                continue
            if isinstance(member, cached_property):
                yield member.func
            else:
                yield getattr(member, "fget", None) or getattr(member, "__func__", member)


@cache
def definitions(module):
    """The source is read, because dataclasses make docstrings up, and overloads hide theirs."""
    found = {}

    def visit(parent, prefix):
        for node in parent.body:
            if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
                found[prefix + node.name] = found.get(prefix + node.name) or ast.get_docstring(node)
                visit(node, f"{prefix}{node.name}.")

    visit(ast.parse(Path(import_module(module).__file__).read_text("utf-8")), "")
    return found


def test_every_public_name_has_a_docstring():
    docstrings = {
        each.__qualname__: definitions(each.__module__)[each.__qualname__]
        for value in exported()
        for each in with_methods(value)
        if (inspect.isclass(each) or inspect.isfunction(each)) and each.__module__.startswith("perdure.")
    }
    assert {"Agent", "Runtime.start", "Usage.tokens", "AnthropicModel"} <= docstrings.keys()
    assert {name for name, text in docstrings.items() if not text} == EXEMPT
