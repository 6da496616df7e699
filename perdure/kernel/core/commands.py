"""The `perdure` commands that messages suggest.

People paste these into a shell, and users choose the ids in them. So every one is built here: each value
stays one word, none is read as an option, and the command looks in the tenant that the message is about.
"""

import re
import shlex

from perdure.kernel.core.identity import DEFAULT_TENANT

# Control characters, lone surrogates, and the marks that reorder a line. None survives being printed.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def command(
    name: str,
    /,
    *arguments: str | None,
    tenant: str | None,
    to_fill: str = "",
    **options: str | bool | None,
) -> str:
    """A line for a shell, as in `command("cancel", run.id, force=True, tenant=run.tenant)`.

    Args:
        name: The subcommand, such as "token issue". It is not quoted.
        arguments: Those that are None are left out.
        tenant: None for a command that has no `--tenant`.
        to_fill: What the reader must write at the end, such as "VALUE". It is not quoted.
        options: True gives a flag. Those that are None or False are left out.
    """
    given = [each for each in arguments if each is not None]
    values = [quoted(each) for each in given]
    options = {"tenant": None if tenant == DEFAULT_TENANT else tenant, **options}
    flags = [option(each, value) for each, value in options.items() if value not in (None, False)]
    looks_like_option = any(each.startswith("-") for each in given)
    words = [*flags, "--", *values] if looks_like_option else [*values, *flags]
    return " ".join(["perdure", name, *words, to_fill]).rstrip(" ")


def option(name: str, value: str | bool | None) -> str:
    """An option for a shell. One whose value is no string is a flag."""
    flag = "--" + name.replace("_", "-")
    if not isinstance(value, str):
        return flag
    separator = "=" if value.startswith("-") else " "
    return flag + separator + quoted(value)


def quoted(word: str) -> str:
    """One word for a shell, in characters that can be printed and pasted."""
    if not _UNPRINTABLE.search(word):
        return shlex.quote(word)
    escaped = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + _UNPRINTABLE.sub(_as_octal_bytes, escaped) + "'"


def _as_octal_bytes(found: re.Match[str]) -> str:
    return "".join(f"\\{byte:03o}" for byte in found[0].encode(errors="surrogatepass"))


def in_tenant(id: str, tenant: str) -> str:
    """A run or a schedule as a log line names it. Two tenants of one worker may use the same id."""
    return id if tenant == DEFAULT_TENANT else f"{id} of tenant {tenant}"
