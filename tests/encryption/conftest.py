import pytest

import perdure
from perdure import Caller
from perdure.infrastructure.serving_factory import load_settings, rekey_database
from tests.conftest import fresh_database, start_servers
from tests.support import markers

OLD, NEW = "old-" + "0123456789" * 3, "new-" + "0123456789" * 3
MARKER = "zqxjvkwmarkerwpfhgb"
ALICE = Caller("alice")


class Site:
    """A database, and the settings that its processes share."""

    def __init__(self, database, folder):
        self.database, self.folder, self.url = database, folder, database["url"]
        self.settings = {**markers.SETTINGS, **database}

    def connect(self, key, agents=None, **options):
        settings = {**self.settings, "encryption_key": key, **options.pop("settings", {})}
        return perdure.connect(agents=agents or markers.agents(), settings=settings, **options)

    def client(self, key):
        return self.connect(key, worker=False)

    async def rekey(self, key, **options):
        return await rekey_database(load_settings({**self.settings, "encryption_key": key}), **options)

    async def leaks(self, marker=MARKER):
        return markers.holding(await markers.stored(self.database, self.folder), marker)


@pytest.fixture(params=["sqlite", "redis"])
async def site(request, tmp_path):
    """With Redis it is PostgreSQL too."""
    async with fresh_database(start_servers(request, request.param), tmp_path) as database:
        yield Site(database, tmp_path)


def only(*kinds):
    return pytest.mark.parametrize("site", kinds, indirect=True)
