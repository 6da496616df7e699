import json
import subprocess
import sys

import pytest

import perdure
from tests.docs.manual import MANUAL, ROOT


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 9000


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_site_builds_with_no_broken_link_and_its_search_has_the_generated_pages(tmp_path):
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    index = json.loads((tmp_path / "search/search_index.json").read_text())
    texts = {entry["location"]: entry["text"] for entry in index["docs"]}
    assert {f"reference/api/perdure/#perdure.{name}" for name in perdure.__all__} - texts.keys() == set()
    assert "reference/api/perdure/#perdure.Runtime.start" in texts
    assert "--expires" in texts["reference/commands/#perdure-token-issue"]
    assert 'class="mermaid"' in (tmp_path / "concepts/index.html").read_text()
