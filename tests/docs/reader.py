"""Does what a page says, in an empty folder."""

import ast
import asyncio
import importlib
import inspect
import os
import re
import subprocess
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from types import ModuleType

from tests.docs.manual import ROOT, blocks


class Reader:
    """The page's blocks share one namespace, whose names are this object's attributes too.

    A block that begins with `# name.py` is also saved under that name.
    """

    def __init__(self, page, request):
        self.page, self.fixture = page, request.getfixturevalue
        self.patch, self.printed = self.fixture("monkeypatch"), ""
        self._module, self._saved = ModuleType("example"), []
        self._runner, self._stack = asyncio.Runner(), AsyncExitStack()
        self.unread = blocks(page, "python")

        folder = self.fixture("tmp_path")
        self.patch.chdir(folder)
        self.patch.syspath_prepend(folder)
        self.patch.setitem(sys.modules, "example", self._module)
        self.patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        self.patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def __getattr__(self, name):
        return getattr(self._module, name)

    def close(self):
        with self._runner:
            self.wait(self._stack.aclose())
        for name in self._saved:
            sys.modules.pop(name, None)

    def wait(self, coroutine):
        return self._runner.run(coroutine)

    def enter(self, manager):
        """It is left when the test ends."""
        if hasattr(manager, "__aenter__"):
            return self.wait(self._stack.enter_async_context(manager))
        return self._stack.enter_context(manager)

    def read(self, count=None, addresses=None):
        """Execute the next blocks, or all that are left, with `addresses` swapped for those of the test."""
        capture = self.fixture("capsys")
        for block in self.unread[:count]:
            text = block.text
            for theirs, ours in (addresses or {}).items():
                text = text.replace(theirs, ours)
            self._execute(text, block.line)
            self.unread.remove(block)
        self.printed += capture.readouterr().out

    def save(self):
        """Only save the blocks that are left, for other processes to run."""
        for block in self.unread:
            name = re.match(r"# (\w+\.py)\n", block.text)[1]
            Path(name).write_text(block.text)
        self.unread = []

    def _execute(self, text, line):
        if named := re.match(r"# (\w+)\.py\n", text):
            Path(f"{named[1]}.py").write_text(text)
            importlib.invalidate_caches()
            self._saved.append(named[1])
        before = dict(vars(self._module))
        code = compile("\n" * line + text, self.page, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if inspect.iscoroutine(result := eval(code, vars(self._module))):
            self.wait(result)
        for name, value in list(vars(self._module).items()):
            new_test = name.startswith("test_") and before.get(name) is not value
            if new_test and inspect.iscoroutine(result := value()):
                self.wait(result)

    def type_commands(self):
        """Each command of a `console` block must print the lines below it, where ... is anything."""
        request_id = ""
        for block in blocks(self.page, "console"):
            for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block.text, re.MULTILINE):
                done = subprocess.run(
                    command.replace("REQUEST", request_id),
                    shell=True,
                    input="",
                    capture_output=True,
                    text=True,
                )
                output = done.stdout + done.stderr
                assert re.search(re.escape(shown).replace(re.escape("..."), ".*"), output), (command, output)
                expected = 1 if "CRASH" in command else 3 if "req_" in shown else 0
                assert done.returncode == expected, (command, output)
                if found := re.search(r"req_\w+", output):
                    request_id = found[0]
