"""The entries of a Typer application."""

import inspect
import typing
from enum import EnumType
from pathlib import Path

import typer

from tests.release.surface.annotations import alternatives, shown
from tests.release.surface.compare import ANY


def entries(app):
    return _command("command perdure", typer.main.get_command(app))


def exits(codes):
    return {f"exit {name}": {"value": code.value} for name, code in codes.__members__.items()}


def _command(key, command):
    found = {key: {}}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        facets = {"takes": _values(inspect.signature(command.callback).parameters[each.name].annotation)}
        facets |= {"required": True} if each.required else {"default": shown(each.default)}
        for facet, bound in (("least", "min"), ("most", "max")):
            if getattr(each, bound, None) is not None:
                facets[facet] = getattr(each, bound)
        if each.multiple or each.nargs == -1:
            facets["repeats"] = True
        if each in arguments:
            found[f"{key} {each.name.upper()}"] = {"has": [f"position {arguments.index(each)}"], **facets}
        else:
            facets["is"] = "flag" if each.is_flag else "option"
            found |= {f"{key} {flag}": facets for flag in (*each.opts, *each.secondary_opts)}
    for name, inner in getattr(command, "commands", {}).items():
        found |= _command(f"{key} {name}", inner)
    return found


def _values(hint):
    """What may be typed: a choice, a number or any text."""
    if isinstance(hint, EnumType):
        return sorted(map(shown, hint))
    if (origin := typing.get_origin(hint)) in (None, typing.Literal):
        return [ANY] if hint in (str, Path) else alternatives(hint)
    parts = typing.get_args(hint)[: 1 if origin is typing.Annotated else None]
    return sorted({each for part in parts for each in _values(part)} - {"None"})
