"""Reads a body's source, to find a use of the time or a random source before the run has any effect.

The search starts at the body and follows calls into the user's own functions. A function that is only
named, as a tool is in `ctx.call(tool)`, is not followed. Names are resolved to the objects that they
stand for, so aliases and the manner of importing make no difference. What cannot be resolved is passed
over, and left to `guard`, which sees the calls that are really made.
"""

import ast
import builtins
import importlib
import inspect
import linecache
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from importlib.util import resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from perdure.agents.tool import FunctionTool
from perdure.fabric.engine.strict.own_code import is_own, package_of
from perdure.fabric.engine.strict.source_nodes import (
    Definition,
    assigned_fields,
    optional_parameters,
    reachable_nodes,
    uses_of_fields,
)
from perdure.fabric.engine.strict.unrepeatable import Unrepeatable, default_factories, unrepeatable
from perdure.fabric.interactive import is_interactive

MAX_DEPTH = 40
"""How many calls deep the search goes, which keeps it well inside Python's recursion limit."""

Values = list[Any]
"""Everything that an expression may stand for. Empty if that is not known."""

_CALL_THEIR_ARGUMENTS = (map, filter, sorted, min, max)


@dataclass(eq=False)
class Scope:
    """The names of one function. Each has the ways to compute its values, one for each assignment."""

    function: FunctionType
    parent: "Scope | None" = None
    names: dict[str, list[Callable[[], Values]]] = field(default_factory=dict)
    passed: set[str] = field(default_factory=set)
    """The parameters whose default is None, and for which the caller gave a value."""
    omitted: set[str] = field(default_factory=set)
    """Those for which it gave none."""


@dataclass(frozen=True)
class Arguments:
    positional: list[Values] = field(default_factory=list)
    passed: frozenset[int | str] = frozenset()
    """The positions and names of those that are not None, as far as the source shows."""

    def after(self, first: list[Any]) -> "Arguments":
        """With the arguments that a method or a `partial` puts before them."""
        moved = frozenset(each + len(first) if isinstance(each, int) else each for each in self.passed)
        return Arguments([[each] for each in first] + self.positional, moved)


@dataclass(frozen=True)
class Nested:
    """A function that the body defines as it runs."""

    definition: Definition
    scope: Scope


@dataclass(frozen=True)
class Instance:
    """An object that the body makes as it runs."""

    kind: type
    given: frozenset[int | str | None] = frozenset()
    """The positions and names of its constructor's arguments. None stands for `*` or `**`."""


def first_unrepeatable_call(body: Callable[..., Any], home: str) -> str | None:
    """The message for the first such call, if there is one."""
    if is_interactive():  # any cell may have redefined a function that the body calls
        _searched.cache_clear()
    return _searched(body, home)


@lru_cache(maxsize=1024)  # more workflows than an application has
def _searched(body: Callable[..., Any], home: str) -> str | None:
    return next(_Search(home).follow(body, Arguments(), 0), None)


class _Search:
    """One walk through a body's source, and through the user's functions that it calls."""

    def __init__(self, home: str) -> None:
        self._home = home
        self._trees: dict[str, ast.AST] = {}
        self._followed: dict[tuple[object, ...], Arguments] = {}

    def follow(self, callee: Any, arguments: Arguments, depth: int) -> Iterator[str]:
        """Search the code that a call of `callee` runs."""
        if depth > MAX_DEPTH:
            return
        if isinstance(callee, Nested):
            scope = Scope(callee.scope.function, callee.scope)
            yield from self._search(callee.definition, scope, arguments, depth)
        elif isinstance(callee, MethodType):
            yield from self.follow(callee.__func__, arguments.after([callee.__self__]), depth)
        elif isinstance(callee, partial):
            yield from self.follow(callee.func, arguments.after(list(callee.args)), depth)
        elif isinstance(callee, type):
            for name in ("__init__", "__post_init__"):
                for method in _attribute(Instance(callee), name):
                    yield from self.follow(method, arguments, depth + 1)
        elif isinstance(callee, FunctionType) and is_own(callee.__code__, callee.__globals__, self._home):
            if definition := self._definition(callee):
                yield from self._search(definition, Scope(callee), arguments, depth)
        elif not isinstance(callee, FunctionTool):  # the guard refuses a direct call of a tool
            # A library's decorator, or an object that can be called.
            for inner in _attribute(callee, "__wrapped__") or _attribute(callee, "__call__"):
                if not inspect.ismethoddescriptor(inner) or hasattr(inner, "__wrapped__"):
                    yield from self.follow(inner, arguments, depth + 1)

    def _search(
        self, definition: Definition, scope: Scope, arguments: Arguments, depth: int
    ) -> Iterator[str]:
        known = [_identity(each) for values in arguments.positional for each in values]
        key = (definition, None if scope.parent else scope.function, arguments.passed, *known)
        if key in self._followed:
            return
        self._followed[key] = arguments  # kept, so that no other object gets one of their ids
        _bind_parameters(definition, scope, arguments)
        nodes = list(reachable_nodes(definition, scope.passed))
        _bind_locals(nodes, scope)
        for node in nodes:
            if isinstance(node, ast.Call):
                yield from self._check(node, scope, depth)
        yield from self._check_defaults(nodes, scope, depth)

    def _check(self, call: ast.Call, scope: Scope, depth: int) -> Iterator[str]:
        given: dict[int | str, ast.expr] = dict(enumerate(call.args))
        given |= {keyword.arg or "**": keyword.value for keyword in call.keywords}
        passed = frozenset(place for place, each in given.items() if not _is_absent(each, scope))
        callees = _values(call.func, scope)
        arguments = Arguments([_values(each, scope) for each in call.args] if callees else [], passed)
        callbacks = [keyword.value for keyword in call.keywords if keyword.arg == "key"]
        if any(callee is each for callee in callees for each in _CALL_THEIR_ARGUMENTS):
            callees = [value for each in call.args[:1] + callbacks for value in _values(each, scope)]
            arguments = Arguments([], frozenset({0}))
        for callee in callees:
            if found := _unrepeatable(callee, len(arguments.passed)):
                yield found.message(_line(call, scope))
            yield from self.follow(callee, arguments, depth + 1)

    def _check_defaults(self, nodes: list[ast.AST], scope: Scope, depth: int) -> Iterator[str]:
        """Finds a use of a field that was filled by a `default_factory` such as `uuid4`."""
        assigned = assigned_fields(nodes)
        for node, used in uses_of_fields(nodes):
            for made in [each for each in _values(node, scope) if isinstance(each, Instance)]:
                for name, factory in default_factories(made.kind, made.given | assigned).items():
                    if used in (name, None) and self._varies(factory, depth):
                        yield (
                            f"A workflow's body uses {made.kind.__name__}.{name} at {_line(node, scope)}. "
                            "Its default is the time or a random value, so a replay would get another. "
                            f"Give {name}= from ctx.now() or ctx.uuid(), or make the object in a tool."
                        )

    def _varies(self, factory: Callable[..., Any], depth: int) -> bool:
        return bool(_unrepeatable(factory, 0)) or any(self.follow(factory, Arguments(), depth + 1))

    def _definition(self, function: FunctionType) -> Definition | None:
        code = function.__code__
        if code.co_filename not in self._trees:
            source = "".join(linecache.getlines(code.co_filename, function.__globals__))
            try:
                self._trees[code.co_filename] = ast.parse(source)
            except SyntaxError:  # the file was edited after its import
                return None
        found = [
            node
            for node in ast.walk(self._trees[code.co_filename])
            if isinstance(node, Definition) and _defines(node, code)
        ]
        return found[0] if len(found) == 1 else None


def home_of(body: Callable[..., Any]) -> str:
    """The package in which a body is defined."""
    function = inspect.unwrap(body.func if isinstance(body, partial) else body)
    return package_of(getattr(function, "__globals__", {}))


def _line(node: ast.expr, scope: Scope) -> str:
    return f"{scope.function.__code__.co_filename}:{node.lineno}"


def _is_absent(argument: ast.expr, scope: Scope) -> bool:
    """True for None, and for a parameter that is handed on though its own caller left it out."""
    if isinstance(argument, ast.Name):
        return argument.id in scope.omitted
    return isinstance(argument, ast.Constant) and argument.value is None


def _unrepeatable(callee: Any, arguments: int) -> Unrepeatable | None:
    if isinstance(callee, partial):
        return _unrepeatable(callee.func, arguments + len(callee.args) + len(callee.keywords))
    return unrepeatable(callee, arguments) if inspect.isroutine(callee) or isinstance(callee, type) else None


def _identity(value: Any) -> object:
    """Equal for values that lead the search the same way, so that it ends on recursive code."""
    if isinstance(value, Nested):
        return value.definition
    if isinstance(value, Instance):
        return value
    return id(value.__func__ if isinstance(value, MethodType) else value)


def _defines(node: Definition, code: CodeType) -> bool:
    if isinstance(node, ast.Lambda):
        body = node.body  # a line may hold several lambdas
        span = (body.lineno, body.end_lineno, body.col_offset, body.end_col_offset)
        return (code.co_name, code.co_firstlineno) == (
            "<lambda>",
            node.lineno,
        ) and span in code.co_positions()
    first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
    return (code.co_name, code.co_firstlineno) == (node.name, first_line)


def _bind_parameters(definition: Definition, scope: Scope, arguments: Arguments) -> None:
    parameters = definition.args
    for parameter in ast.iter_child_nodes(parameters):
        if isinstance(parameter, ast.arg):
            scope.names[parameter.arg] = []
    positional = [each.arg for each in parameters.posonlyargs + parameters.args]
    for name, values in zip(positional, arguments.positional, strict=False):
        scope.names[name] = [values.copy]
    by_position = {name for at, name in enumerate(positional) if at in arguments.passed}
    optional = optional_parameters(definition)
    scope.passed = optional & (by_position | arguments.passed)
    scope.omitted = optional - scope.passed


def _bind_locals(nodes: list[ast.AST], scope: Scope) -> None:
    def bind(name: str, values: Callable[[], Values]) -> None:
        scope.names.setdefault(name, []).append(values)

    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                scope.names.setdefault(name, [])
                scope.omitted.discard(name)
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=value)
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value)
                | ast.NamedExpr(target=ast.Name(id=name), value=value)
            ):
                bind(name, partial(_values, value, scope))
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                bind(node.name, [Nested(node, scope)].copy)
            case ast.Import():
                for alias in node.names:
                    module = alias.name if alias.asname else alias.name.partition(".")[0]
                    bind(alias.asname or module, partial(_imported, module, None, scope))
            case ast.ImportFrom():
                module = "." * node.level + (node.module or "")
                for alias in node.names:
                    bind(alias.asname or alias.name, partial(_imported, module, alias.name, scope))


def _imported(module: str, name: str | None, scope: Scope) -> Values:
    with suppress(Exception):  # the body meets the same error, if it gets to that import
        module = resolve_name(module, scope.function.__globals__.get("__package__"))
        found = importlib.import_module(module)
        if name is None:
            return [found]
        return _attribute(found, name) or [importlib.import_module(f"{module}.{name}")]
    return []


def _values(node: ast.expr, scope: Scope) -> Values:
    match node:
        case ast.Name():
            return _lookup(node.id, scope)
        case ast.Attribute():
            return [value for owner in _values(node.value, scope) for value in _attribute(owner, node.attr)]
        case ast.Lambda():
            return [Nested(node, scope)]
        case ast.IfExp():
            return _values(node.body, scope) + _values(node.orelse, scope)
        case ast.Call():
            places = [None if isinstance(each, ast.Starred) else at for at, each in enumerate(node.args)]
            given = frozenset([*places, *(keyword.arg for keyword in node.keywords)])
            return [Instance(kind, given) for kind in _values(node.func, scope) if isinstance(kind, type)]
    return []


def _lookup(name: str, scope: Scope) -> Values:
    if name in scope.names:
        assignments = scope.names[name]
        scope.names[name] = []  # `x = x.next` must not recurse
        values = list({_identity(each): each for compute in assignments for each in compute()}.values())
        scope.names[name] = [values.copy]
        return values
    if scope.parent:
        return _lookup(name, scope.parent)
    function = scope.function
    for free, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if free == name:
            try:
                return [cell.cell_contents]
            except ValueError:  # not assigned yet
                return []
    return [names[name] for names in (function.__globals__, vars(builtins)) if name in names][:1]


def _attribute(owner: Any, name: str) -> Values:
    """`owner.name`, found without running a property or any other code of the owner."""
    if isinstance(owner, ModuleType):
        with suppress(Exception):
            return [getattr(owner, name)]  # a package may load a submodule only now, as numpy does
        return []
    holder = owner.kind if isinstance(owner, Instance) else owner
    found = inspect.getattr_static(holder, name, None)
    kind = holder if isinstance(holder, type) else type(holder)
    if isinstance(found, staticmethod):
        return [found.__func__]
    if isinstance(found, classmethod) or type(found).__name__ == "classmethod_descriptor":
        return [found.__get__(None, kind)]
    is_method = owner is not kind and found is inspect.getattr_static(kind, name, None)
    if is_method and isinstance(found, FunctionType):
        return [MethodType(found, owner)]
    if is_method and isinstance(owner, Instance) and inspect.ismethoddescriptor(found):
        # A compiled method, such as a numpy generator's. Its constructor was checked for a seed.
        return [found] if isinstance(getattr(found, "__wrapped__", None), FunctionType) else []
    if is_method and type(found).__name__ == "method_descriptor":
        return [found.__get__(owner)]
    return [] if found is None else [found]
