import shutil
from contextlib import ExitStack

import pytest

from tests.cli import shop
from tests.cli.shell import Shell
from tests.support.model_server import model_server


@pytest.fixture
def shell(tmp_path, monkeypatch, cached_bytecode, no_ambient_settings):
    shutil.copy(shop.__file__, tmp_path)
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield Shell(tmp_path, stack)


@pytest.fixture
async def rt(shell):
    """A worker in this process, which is quicker than a command where a test only needs runs to exist."""
    agents = [shop.echo, shop.support, shop.treasury, shop.mailer, shop.bulk, shop.fragile, shop.nasty]
    async with shell.connect(*agents) as rt:
        yield rt


@pytest.fixture
def server(shell):
    """Where the commands find the model openai-compatible:tiny."""
    with model_server() as server:
        shell.env["OPENAI_COMPATIBLE_BASE_URL"] = f"{server.url}/v1"
        yield server
