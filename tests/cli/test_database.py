"""How a worker names its database."""

import pytest

from perdure.serving.cli.database import Database


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("sqlite:////data/agents.db", "/data/agents.db"),
        ("postgresql://me:secret@db:5432/shop", "PostgreSQL at db:5432/shop"),
        ("postgresql://db/shop?password=secret", "PostgreSQL at db/shop"),
        ("postgresql://db?password=a@secret", "PostgreSQL"),
        ("postgresql://me:secret?/@secret@db/shop", "PostgreSQL"),
    ],
)
def test_the_name_holds_no_password(url, name):
    assert Database(url).name == name
