"""The first mistakes of a script get advice."""

import pytest

import perdure
from perdure.client import run as client_run


def test_a_wait_that_times_out_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(client_run, "_LAST_LOOK", 60)
    url = f"sqlite:///{tmp_path}/runs.db"
    with perdure.Client(url) as client, pytest.raises(TimeoutError, match=r"is queued: .*worker"):
        client.run("misspelt", "Hello", timeout=0.01)


def test_what_is_not_a_requests_id_is_named(tmp_path):
    with perdure.Client(f"sqlite:///{tmp_path}/runs.db") as client:
        with pytest.raises(perdure.RequestNotFound, match="looks like a run's id"):
            client.approve(client.start("support", "Hello").id)
        with pytest.raises(perdure.InvalidInput, match=r"Give request\.id"):
            client.approve(object.__new__(perdure.Request))


def test_a_servers_address_is_not_taken_for_the_database():
    with pytest.raises(perdure.ConfigError, match="the database's URL"):
        perdure.Client("http://localhost").requests()
