"""A later release's migration, on a database that this one made."""

import shutil
from importlib.resources import files

import pytest

import perdure
from perdure.infrastructure.storage import migrations
from tests.engine.test_threads import parrot


@pytest.fixture
def ship(database, tmp_path, monkeypatch):
    """Call it with the statements of a migration, in which `{}` is what comes before a table's name."""
    kind, prefix = ("sqlite", "") if database["url"].startswith("sqlite") else ("postgres", "perdure.")
    folder = tmp_path / "release" / "migrations"
    shutil.copytree(files(f"perdure.infrastructure.{kind}") / "migrations", folder)
    (folder / ".DS_Store").write_bytes(b"\xff")

    def ship(*statements):
        for number, statement in enumerate(statements):
            (folder / f"9999_{number}.sql").write_text(statement.format(prefix))
        monkeypatch.setattr(migrations, "files", lambda package: folder.parent)

    return ship


async def test_a_later_migration_is_applied_whole_and_once_beside_a_running_process(database, ship):
    url, adding = database["url"], "ALTER TABLE {}runs ADD COLUMN note text;"
    async with perdure.connect(url, agents=[parrot]) as old:
        assert await old.run(parrot, "before", id="before") == "before"

        ship(adding, "ALTER TABLE {}missing ADD COLUMN note text;")
        with pytest.raises(perdure.ConfigError, match="perdure migrate"):
            async with perdure.connect(url, settings={"migrate": False}):
                pass
        with pytest.raises(Exception, match="missing"):
            async with perdure.connect(url):
                pass

        ship(adding, "UPDATE {}runs SET note = id;")
        for migrate in (True, True, False):
            async with perdure.connect(url, worker=False, settings={"migrate": migrate}) as new:
                assert await (await new.get("before")).result() == "before"
        assert await old.run(parrot, "after") == "after"
