"""The parts of one function's source that `source_check` has to look at."""

import ast
from collections.abc import Iterator, Set

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

_SENDS_ITS_ARGUMENTS = ("call", "start", "publish")
"""Methods of a workflow's context."""


def optional_parameters(definition: Definition) -> set[str]:
    """Those whose default is None."""
    parameters = definition.args
    positional = parameters.posonlyargs + parameters.args
    defaults = [
        *zip(reversed(positional), reversed(parameters.defaults), strict=False),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    return {each.arg for each, value in defaults if isinstance(value, ast.Constant) and value.value is None}


def reachable_nodes(definition: Definition, passed: Set[str]) -> Iterator[ast.AST]:
    """The nodes of a function in the order of its source, without the insides of nested definitions.

    The fallback for a parameter that was `passed` is left out, as in `today or date.today()`.
    """
    pending: list[ast.AST] = [definition.body] if isinstance(definition, ast.Lambda) else [*definition.body]
    pending.reverse()
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(_reachable_children(node, passed))


def _reachable_children(node: ast.AST, passed: Set[str]) -> list[ast.AST]:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Lambda() | ast.ClassDef():
            return []
        case ast.BoolOp(op=ast.Or(), values=[first, *_]) if _outcome(first, passed):
            return [first]
        case ast.If() if (outcome := _outcome(node.test, passed)) is not None:
            return [*(node.body if outcome else node.orelse)]
        case ast.IfExp() if (outcome := _outcome(node.test, passed)) is not None:
            return [node.body if outcome else node.orelse]
    return list(ast.iter_child_nodes(node))


def _outcome(test: ast.expr, passed: Set[str]) -> bool | None:
    """The outcome of a test for whether a parameter was passed. None if it is some other test."""
    match test:
        case ast.Name(id=name) if name in passed:
            return True
        case ast.UnaryOp(op=ast.Not(), operand=ast.Name(id=name)) if name in passed:
            return False
        case ast.Compare(left=ast.Name(id=name), ops=[ast.Is() | ast.IsNot() as operator]) if name in passed:
            compared = test.comparators[0]
            if isinstance(compared, ast.Constant) and compared.value is None:
                return isinstance(operator, ast.IsNot)
    return None


def assigned_fields(nodes: list[ast.AST]) -> set[str]:
    return {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }


def uses_of_fields(nodes: list[ast.AST]) -> Iterator[tuple[ast.expr, str | None]]:
    """Each object whose field must be the same on replay, with that field's name, or None for every field.

    An object that goes to one call is safe, as that call's arguments are stored. At a second use, a replay
    would send another object than the one that the first call got.
    """
    yield from ((node.value, node.attr) for node in nodes if isinstance(node, ast.Attribute))
    sent: set[str] = set()
    for node in nodes:
        for each in _sent_by(node):
            if isinstance(each, ast.Name):
                if each.id in sent:
                    yield each, None
                sent.add(each.id)


def _sent_by(node: ast.AST) -> list[ast.expr]:
    match node:
        case ast.Call(func=ast.Attribute(attr=method)) if method in _SENDS_ITS_ARGUMENTS:
            return [*node.args, *(keyword.value for keyword in node.keywords)]
        case ast.Return(value=ast.expr() as value):
            return [value]
    return []
