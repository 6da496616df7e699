"""The entries of what a module lists in `__all__`."""

import ast
import dataclasses
import inspect
import textwrap
import typing
from enum import Enum
from functools import cache, cached_property
from types import SimpleNamespace

from pydantic import BaseModel
from typing_extensions import is_protocol, is_typeddict

from tests.release.surface.annotations import alternatives, default_of, hints, shown

ONLY_MEMBERS = {
    "Agent": {"name"},
    "Workflow": {"name"},
    "FunctionTool": {"name", "__call__"},
    "Router": set(),
    **{
        f"{name}Model": {"generate", "aclose", "name", "context_window"}
        for name in ("Anthropic", "OpenAI", "OpenAICompatible", "Gemini", "OpenRouter", "PydanticAI")
    },
    **{
        f"{cloud}{kind}Model": {"generate", "aclose", "name", "context_window"}
        for cloud in ("Azure", "Bedrock", "Vertex")
        for kind in ("", "Claude")
    },
    **{f"{name}Backend": {"__aenter__"} for name in ("Sqlite", "Postgres", "Redis", "InMemory")},
    "BackendConformance": set(),
}
"""Their other members are the engine's, or tests."""
NO_CONSTRUCTOR = {"Runtime", "Run", "Session", "FunctionTool", "BackendConformance"}
"""Users get these, and never make them."""
NOT_IMPLEMENTED_BY_USERS = {"CancellationToken", "Child", "Context", "Host"}
"""These Protocols may grow as a class may."""
SUBCLASSED_BY_USERS = {"Augment", "Middleware"}
"""Only these Protocols hand their default bodies on. Any other may be implemented without inheriting."""

_SPECIAL = {"__call__", "__await__", "__iter__", "__aiter__", "__enter__", "__aenter__", "__add__", "__sub__"}
_Parameter = inspect.Parameter


def entries(module):
    found = {}
    for name in module.__all__:
        key, value = f"{module.__name__}.{name}", getattr(module, name)
        if typing.get_origin(value):
            found[key] = {"is": "type", "takes": alternatives(value)}
        elif isinstance(value, type):
            found |= of_class(key, value)
        elif inspect.isfunction(value):
            found |= _function(key, typing.get_overloads(value) or [value])
        else:
            found[key] = {"is": "value"}
    return found


def of_class(key, kind):
    if is_typeddict(kind):
        return {key: {"is": "TypedDict"}} | {f"{key} .{name}": each for name, each in _options(kind).items()}
    found = {key: {"is": "Protocol" if is_protocol(kind) else "class"}}
    if issubclass(kind, BaseException | Enum):
        bases = [each for each in kind.__mro__[1:-1] if issubclass(each, Exception | str | int)]
        found[key]["has"] = sorted(f"base {each.__name__}" for each in bases)
    if issubclass(kind, Enum):
        found |= {f"{key} .{name}": {"value": shown(each)} for name, each in kind.__members__.items()}
    elif not (is_protocol(kind) or kind.__name__ in NO_CONSTRUCTOR or issubclass(kind, BaseModel)):
        found |= _constructor(key, kind)
    implemented = is_protocol(kind) and kind.__name__ not in NOT_IMPLEMENTED_BY_USERS
    inherited = kind.__name__ in SUBCLASSED_BY_USERS
    for name, (owner, member) in _members(kind).items():
        if name in ONLY_MEMBERS.get(kind.__name__, [name]) and f"{key} .{name}" not in found:
            found |= _member(f"{key} .{name}", owner, name, member, implemented, inherited)
    return found


def _options(kind):
    return {
        name: {"takes": alternatives(hint)} | ({"required": True} if name in kind.__required_keys__ else {})
        for name, hint in hints(kind).items()
    }


def _ancestors(kind):
    """Those of the same package, the most distant first."""
    package = kind.__module__.partition(".")[0]
    return [each for each in reversed(kind.__mro__) if each.__module__.partition(".")[0] == package]


def _constructor(key, kind):
    # A Protocol has a stand-in for `__init__`, which plants another in a subclass at its first use.
    written = [
        init
        for each in _ancestors(kind)
        if not is_protocol(each)
        and inspect.isfunction(init := vars(each).get("__init__"))
        and init.__module__ == each.__module__
    ]
    if issubclass(kind, tuple):
        written = [kind.__new__]
    if not written:
        return {}
    generated = _is_generated(written[-1])
    fields = dataclasses.fields(kind) if generated and dataclasses.is_dataclass(kind) else ()
    found = _parameters(written[-1], hints(kind if generated else written[-1]), bound=True)
    for each in fields:
        if "default" in found.get(each.name, ()):
            found[each.name]["default"] = shown(default_of(each))
    return {f"{key} ({name})": facets for name, facets in found.items()}


def _members(kind):
    """By name, each with the class that has it. One that has no value in the class is `empty`."""
    found = {}
    for owner in _ancestors(kind):
        names = [*inspect.get_annotations(owner), *_assigned(vars(owner).get("__init__"))]
        found |= dict.fromkeys(names, (owner, _Parameter.empty))
        if not issubclass(owner, BaseModel):
            found |= {name: (owner, member) for name, member in vars(owner).items()}
    return {name: each for name, each in found.items() if not name.startswith("_") or name in _SPECIAL}


def _is_generated(function):
    return function.__code__.co_filename.startswith("<")


@cache
def _tree(function):
    return ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]


def _assigned(init):
    if not inspect.isfunction(init) or _is_generated(init) or init.__module__ == "typing":
        return []
    return [
        node.attr
        for node in ast.walk(_tree(init))
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", "") == "self"
    ]


def _is_stub(function):
    return all(
        isinstance(each, ast.Pass | ast.Raise)
        or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in _tree(function).body
    )


def _member(key, owner, name, member, implemented, inherited):
    function = getattr(member, "__func__", member)
    if inspect.isfunction(function):
        # In a Protocol the last overload stands, and it does not know its own name.
        named = SimpleNamespace(__module__=owner.__module__, __qualname__=f"{owner.__qualname__}.{name}")
        forms = typing.get_overloads(named) or [function]
        found = _function(key, forms, bound=not isinstance(member, staticmethod))
        lacking = implemented and _is_stub(forms[-1])
    elif isinstance(member, property | cached_property):
        getter = member.fget if isinstance(member, property) else member.func
        found = {key: {"is": "attribute", "gives": alternatives(hints(getter).get("return", typing.Any))}}
        lacking = implemented and _is_stub(getter)
    else:
        found = {key: {"is": "attribute", "gives": alternatives(hints(owner).get(name, typing.Any))}}
        lacking = member is _Parameter.empty
    if implemented:
        # Users stand on both sides of it: no type may move, and they must accept every parameter.
        for each, facets in found.items():
            facets["type"] = facets.pop("takes", None) or facets.pop("gives", None)
            if lacking or not inherited or each != key:
                facets["required"] = True
        if not lacking:  # those who do inherit rely on it
            found[key]["default"] = "inherited"
    return found


def _function(key, forms, bound=False):
    """Overloads count as one signature, which takes what any of them does."""
    signatures = [_parameters(form, hints(form), bound) for form in forms]
    results = sorted({each for form in forms for each in alternatives(hints(form).get("return", typing.Any))})
    kind = "async function" if inspect.iscoroutinefunction(forms[-1]) else "function"
    found = {key: {"is": kind, "gives" if len(forms) == 1 else "has": results}}
    for name in {name for each in signatures for name in each}:
        seen = [each[name] for each in signatures if name in each]
        merged = {facet: value for facets in seen for facet, value in facets.items() if facet != "required"}
        for facet in {"has", "takes"} & merged.keys():
            merged[facet] = sorted({each for facets in seen for each in facets.get(facet, ())})
        if all(each.get(name, {}).get("required") for each in signatures):
            merged["required"] = True
        found[f"{key} ({name})"] = merged
    return found


def _parameters(function, types, bound):
    found = {}
    for place, each in enumerate(list(inspect.signature(function).parameters.values())[bound:]):
        hint = types.get(each.name, typing.Any)
        if each.kind is each.VAR_KEYWORD and getattr(typing.get_origin(hint), "_name", "") == "Unpack":
            options = _options(typing.get_args(hint)[0])
            found |= {name: {"has": ["name"], **facets} for name, facets in options.items()}
        elif each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            found["*" if each.kind is each.VAR_POSITIONAL else "**"] = {"takes": alternatives(hint)}
        else:
            ways = ["name"] * (each.kind is not each.POSITIONAL_ONLY)
            ways += [f"position {place}"] * (each.kind is not each.KEYWORD_ONLY)
            need = {"required": True} if each.default is each.empty else {"default": shown(each.default)}
            found[each.name] = {"has": ways, "takes": alternatives(hint), **need}
    return found
