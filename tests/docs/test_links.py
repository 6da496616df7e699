import re

import pytest

from tests.docs.manual import PAGES, ROOT, anchors, prose


def links(page):
    """Each relative link, as its text, its file and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not re.match(r"[a-z]+:", link):
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = [
        link
        for link, file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_every_page_is_at_most_two_links_from_the_readme():
    near = {file for _, file, _ in links(ROOT / "README.md") if file in PAGES}
    reached = near | {file for page in near for _, file, _ in links(page)}
    assert set(ROOT.glob("docs/**/*.md")) - reached == set()


def test_the_architecture_names_source_files_that_exist():
    paths = re.findall(r"`(\w+/[\w/]+(?:\.py)?)`", prose(ROOT / "docs/internals/architecture.md"))
    assert paths
    assert [path for path in paths if not (ROOT / "perdure" / path).exists()] == []
