"""The official MCP conformance suite, for clients and for servers. It is installed on first use.

Both functions block, so call them with `asyncio.to_thread` if what they test is on your event loop.
"""

import json
import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.support import conda, npm
from tests.support.missing import missing

VERSION = "0.1.16"
TIMEOUT = 300
"""Seconds for a whole run of the suite, on a loaded machine."""

_RESULT_FOLDER = re.compile(r"(?:server-)?(.+)-\d{4}-\d\d-\d\dT[\d-]+Z")


@dataclass
class Report:
    checks: dict
    """The checks that were made, by scenario."""
    output: str

    @property
    def problems(self):
        """For each scenario that did not pass, what it objected to. A warning counts, as in the suite."""
        found = {
            scenario: [
                f"{check['id']}: {check.get('errorMessage') or check['description']}"
                for check in checks
                if check["status"] in ("FAILURE", "WARNING")
            ]
            for scenario, checks in self.checks.items()
        }
        return {scenario: problems for scenario, problems in found.items() if problems}

    @property
    def passed(self):
        return set(self.checks) - set(self.problems)


def check_server(url, *options):
    """Test the server at `url`. Options are the suite's own, such as "--scenario", "tools-list"."""
    return _run("server", "--url", url, *options)


def check_client(command, *options):
    """Test a client. For each scenario the suite runs `command` in a shell, with a URL as its last word."""
    return _run("client", "--command", command, "--timeout", str(TIMEOUT * 1000), *options)


def _run(*arguments):
    program = npm.package("@modelcontextprotocol/conformance", VERSION) / "dist/index.js"
    with tempfile.TemporaryDirectory() as results:
        done = subprocess.run(
            [_node(), program, *arguments, "--output-dir", results],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=TIMEOUT,
        )
        checks = {
            _RESULT_FOLDER.fullmatch(str(file.parent.relative_to(results)))[1]: json.loads(file.read_text())
            for file in Path(results).rglob("checks.json")
        }
    assert checks, f"The suite ran no scenario:\n{done.stdout[-2000:]}"
    return Report(checks, done.stdout)


def _node():
    """The suite needs Node 22, which is newer than Debian's."""
    try:
        return conda.programs(conda.CACHE / "node-22", "nodejs 22.*") / "node"
    except conda.InstallError as error:
        missing(str(error))
