"""What MkDocs adds to docs/ as it builds the site.

- The API and command references, which are made from the source, so they cannot go out of date.
- A page for each file outside docs/ that a page links to, so the same link works here and in the repository.
- The script that draws diagrams, from the npm package in the folder that `MERMAID` names.
"""

import os
import re
from importlib import import_module
from pathlib import Path

import typer
from mkdocs.structure.files import File
from mkdocs.utils import get_relative_url

from perdure.serving.cli.app import app

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
MODULES = ["perdure", "perdure.testing", "perdure.capabilities", "perdure.serving", "perdure.kernel"]
RELATIVE_LINK = re.compile(r"\]\((\.\./[^)#\s]+)")
MERMAID_SCRIPT = "assets/mermaid.min.js"


def on_files(files, config):
    pages = {f"reference/api/{module}.md": api_page(module) for module in MODULES}
    pages["reference/api/perdure.infrastructure.md"] = adapters_page()
    pages["reference/commands.md"] = "# Every command\n\n" + "\n".join(command_sections())
    for page in files.documentation_pages():
        for link in RELATIVE_LINK.findall(page.content_string):
            if path := outside_docs(page, link):
                pages[address_of(path)] = repository_page(path)
    for address, text in pages.items():
        files.append(File.generated(config, address, content=text))
    if mermaid := os.environ.get("MERMAID"):
        files.append(File.generated(config, MERMAID_SCRIPT, abs_src_path=f"{mermaid}/dist/mermaid.min.js"))
    return files


def on_page_markdown(markdown, page, config, files):
    def within_the_site(link):
        path = outside_docs(page.file, link[1])
        return f"]({get_relative_url(address_of(path), page.file.src_uri)}" if path else link[0]

    return RELATIVE_LINK.sub(within_the_site, markdown)


def on_page_content(html, page, config, files):
    if 'class="mermaid"' in html and files.get_file_from_path(MERMAID_SCRIPT):
        return f'{html}<script src="{get_relative_url(MERMAID_SCRIPT, page.url)}"></script>'
    return html


def api_page(module):
    names = set(import_module(module).__all__)
    if module != "perdure":
        names -= set(import_module("perdure").__all__)
    return f"# `{module}`\n\n" + "\n".join(api_entry(module, name) for name in sorted(names))


def adapters_page():
    entries = []
    for file in sorted((ROOT / "perdure/infrastructure").rglob("*.py")):
        if "__all__" in file.read_text("utf-8") and file.parent.name != "serving_factory":
            module = ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            entries.append(f"## `{module.removeprefix('perdure.infrastructure.')}`\n")
            entries += [api_entry(module, name, level=3) for name in import_module(module).__all__]
    return "# `perdure.infrastructure`\n\n" + "\n".join(entries)


def api_entry(module, name, level=2):
    """A directive that mkdocstrings replaces with the signature, the docstring and the members."""
    return f"::: {module}.{name}\n    options: {{heading_level: {level}}}\n"


def command_sections(command=None, name="perdure", parent=None):
    """The `--help` of a command, and of each command beneath it."""
    command = command or typer.main.get_command(app)
    context = command.context_class(command, info_name=name, parent=parent, terminal_width=100)
    yield f"## `{context.command_path}`\n\n```text\n{command.get_help(context)}\n```\n"
    for name, each in getattr(command, "commands", {}).items():
        yield from command_sections(each, name, context)


def outside_docs(page, link):
    """The file that a link leads to, if it exists and is not in docs/."""
    path = Path(os.path.normpath((DOCS / page.src_uri).parent / link))
    return path if path.is_file() and not path.is_relative_to(DOCS) else None


def address_of(path):
    return f"repository/{path.relative_to(ROOT).with_suffix('.md').as_posix()}"


def repository_page(path):
    text = path.read_text("utf-8")
    if path.suffix == ".md":
        return text.replace("](docs/", "](../")
    return f"# `{path.relative_to(ROOT).as_posix()}`\n\n````python\n{text}````\n"
