"""What becomes of a test that needs a program this machine cannot provide."""

import os

import pytest


def missing(reason):
    """Skip the test, or fail it under PERDURE_TEST_ALL=1."""
    if os.environ.get("PERDURE_TEST_ALL") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)
