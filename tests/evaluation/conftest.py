import pytest

from tests.evaluation.desk import DONE


@pytest.fixture(autouse=True)
def nothing_real_happens():
    """Each test clears `DONE` once it has its recording, so whatever is there now an evaluation did."""
    DONE.clear()
    yield
    assert DONE == []
