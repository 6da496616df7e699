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
from perdure.fabric.engine.own_code import is_own, package_of
from perdure.fabric.engine.unrepeatable import unrepeatable

MAX_DEPTH = 40
"""How many calls deep the search goes, which keeps it well inside Python's recursion limit."""

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Values = list[Any]
"""Everything that an expression may stand for. Empty if that is not known."""

_CALL_THEIR_ARGUMENTS = (map, filter, sorted, min, max)


@dataclass(eq=False)
class Scope:
    """The names of one function. Each has the ways to compute its values, one for each assignment."""

    function: FunctionType
    parent: "Scope | None" = None
    names: dict[str, list[Callable[[], Values]]] = field(default_factory=dict)


@dataclass(frozen=True)
class Nested:
    """A function that the body defines as it runs."""

    definition: Definition
    scope: Scope


@dataclass(frozen=True)
class Instance:
    """An object that the body makes as it runs."""

    kind: type


@lru_cache(maxsize=1024)  # more workflows than an application has
def first_unrepeatable_call(body: Callable[..., Any], home: str) -> str | None:
    """The message for the first such call, if there is one."""
    return next(_Search(home).follow(body, [], 0), None)


class _Search:
    def __init__(self, home: str) -> None:
        self._home = home
        self._trees: dict[str, ast.AST] = {}
        self._followed: dict[tuple[object, ...], list[Values]] = {}

    def follow(self, callee: Any, arguments: list[Values], depth: int) -> Iterator[str]:
        """Search the code that a call of `callee` runs."""
        if depth > MAX_DEPTH:
            return
        if isinstance(callee, Nested):
            scope = Scope(callee.scope.function, callee.scope)
            yield from self._search(callee.definition, scope, arguments, depth)
        elif isinstance(callee, MethodType):
            yield from self.follow(callee.__func__, [[callee.__self__], *arguments], depth)
        elif isinstance(callee, partial):
            yield from self.follow(callee.func, [[each] for each in callee.args] + arguments, depth)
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
        self, definition: Definition, scope: Scope, arguments: list[Values], depth: int
    ) -> Iterator[str]:
        passed = [_identity(each) for values in arguments for each in values]
        key = (definition, None if scope.parent else scope.function, *passed)
        if key in self._followed:
            return
        self._followed[key] = arguments  # kept, so that no other object gets one of their ids
        _bind_parameters(definition, scope, arguments)
        nodes = list(_own_nodes(definition))
        _bind_locals(nodes, scope)
        for node in nodes:
            if isinstance(node, ast.Call):
                yield from self._check(node, scope, depth)

    def _check(self, call: ast.Call, scope: Scope, depth: int) -> Iterator[str]:
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
        count = sum(not (isinstance(each, ast.Constant) and each.value is None) for each in given)
        callees = _values(call.func, scope)
        arguments = [_values(each, scope) for each in call.args] if callees else []
        callbacks = [keyword.value for keyword in call.keywords if keyword.arg == "key"]
        if any(callee is each for callee in callees for each in _CALL_THEIR_ARGUMENTS):
            callees = [value for each in call.args[:1] + callbacks for value in _values(each, scope)]
            arguments = []
        for callee in callees:
            function = callee.func if isinstance(callee, partial) else callee
            bound = len(callee.args) + len(callee.keywords) if isinstance(callee, partial) else 0
            is_named = inspect.isroutine(function) or isinstance(function, type)
            if is_named and (found := unrepeatable(function, count + bound)):
                yield found.message(f"{scope.function.__code__.co_filename}:{call.lineno}")
            yield from self.follow(callee, arguments, depth + 1)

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


def _own_nodes(definition: Definition) -> Iterator[ast.AST]:
    """The nodes of a function in the order of its source, without the insides of nested definitions."""
    pending: list[ast.AST] = [definition.body] if isinstance(definition, ast.Lambda) else [*definition.body]
    pending.reverse()
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, Definition | ast.ClassDef):
            pending += reversed(list(ast.iter_child_nodes(node)))


def _bind_parameters(definition: Definition, scope: Scope, arguments: list[Values]) -> None:
    for parameter in ast.iter_child_nodes(definition.args):
        if isinstance(parameter, ast.arg):
            scope.names[parameter.arg] = []
    for parameter, values in zip(definition.args.posonlyargs + definition.args.args, arguments, strict=False):
        scope.names[parameter.arg] = [values.copy]


def _bind_locals(nodes: list[ast.AST], scope: Scope) -> None:
    def bind(name: str, values: Callable[[], Values]) -> None:
        scope.names.setdefault(name, []).append(values)

    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                scope.names.setdefault(name, [])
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
            return [Instance(kind) for kind in _values(node.func, scope) if isinstance(kind, type)]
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
    if is_method and type(found).__name__ == "method_descriptor" and not isinstance(owner, Instance):
        return [found.__get__(owner)]
    return [] if found is None else [found]
