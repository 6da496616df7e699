"""Options that are written once, and added to several commands. Typer reads them from a signature."""

import functools
import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any, TypeVar

T = TypeVar("T")


def option_group(name: str, read: Callable[..., Any]) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Put the options of `read` in place of a command's parameter `name`, which gets what `read` gives."""
    group = inspect.signature(read).parameters

    def decorate(command: Callable[..., T]) -> Callable[..., T]:
        @functools.wraps(command)
        def invoke(**options: Any) -> T:
            value = read(**{each: options.pop(each) for each in group})
            return command(**options, **{name: value})

        parameters: list[Parameter] = []
        for each in inspect.signature(command).parameters.values():
            parameters += group.values() if each.name == name else [each]
        _set_parameters(invoke, parameters)
        return invoke

    return decorate


def add_option(wrapper: Callable[..., Any], name: str, option: Any, default: Any) -> None:
    """Give the wrapper of a command one option more than the command has."""
    added = Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=option)
    _set_parameters(wrapper, [*inspect.signature(wrapper).parameters.values(), added])


def _set_parameters(command: Callable[..., Any], parameters: Iterable[Parameter]) -> None:
    by_keyword = [each.replace(kind=Parameter.KEYWORD_ONLY) for each in parameters]
    command.__dict__["__signature__"] = inspect.Signature(by_keyword)
